"""Batches of groups, by token budget, for ranks, bounded in staleness, or replayed. No I/O."""
