"""Whole jobs, simulated on the catalog's entry point: a random pipeline, random faults, and then a heal.

After the heal, steps must keep coming, with no more waiting and no more samples than the rules allow. Then the stream
is finished, and must end empty. Throughout, every batch that the trainer takes is checked. A seed decides everything.

    python -m tests.simulation 100000 [FIRST]
"""
