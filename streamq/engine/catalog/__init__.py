"""The catalog: a state machine that knows every sample. It does no I/O, and is told the time."""
