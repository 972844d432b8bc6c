"""Which ready samples make up a batch."""
