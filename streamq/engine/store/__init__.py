"""A store: a node that has joined a catalog elsewhere."""
