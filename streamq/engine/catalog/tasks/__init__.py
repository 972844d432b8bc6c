"""Which consumer gets which batch, and what happens when it does not acknowledge it."""
