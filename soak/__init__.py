"""A seeded chaos run, with a checker that accounts for every sample. See docs/testing.md."""
