"""The options of an engine, and where they come from."""
