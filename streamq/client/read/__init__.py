"""A plan, from the engine's message to columns in the reader's memory."""
