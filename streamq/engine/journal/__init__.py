"""The stored form of streams, which checkpoints and data directories share. docs/formats.md describes it."""
