"""A catalog and a store for each node, kept running by Ray actors. Nothing here imports torch."""
