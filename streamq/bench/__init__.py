"""streamq beside its peers: `streamq bench`.

To add a workload, give it a driver class in `drivers`, a timed loop in `workloads` and its targets in `report`.
To add a system, write one module in `systems` and list it there.
"""
