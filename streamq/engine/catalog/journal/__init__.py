"""Streams as journal records, and back."""
