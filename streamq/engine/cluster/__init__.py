"""Many hosts: one catalog, and a store on each node. The catalog's process is a node too, number 0."""
