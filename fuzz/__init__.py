"""Fuzzes the parsers that streamq wrote, and the code that acts on what they return. See docs/testing.md."""
