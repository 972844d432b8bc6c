"""How the streams share the time of the loop."""
