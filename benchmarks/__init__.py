"""streamq beside its peers: run `python -m benchmarks` from the repository root.

To add a workload, give it a driver class in `drivers`, a timed loop in `workloads` and its targets in `report`.
To add a system, write one module in `systems` and list it there.
"""
