"""The catalog's side of a cluster."""
