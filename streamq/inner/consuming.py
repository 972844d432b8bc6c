"""For a consumer that takes batches on another process's behalf, ahead of their use."""

from __future__ import annotations

from streamq import sync
from streamq.client.arguments import check_name, check_names
from streamq.client.connection.waiting import finalizing
from streamq.client.consume.options import ConsumeOptions

__all__ = ["ConsumeOptions", "check_name", "check_names", "finalizing", "mark_used", "run_ahead"]


def run_ahead(batches: sync.BatchStream) -> None:
    """From now on, taking a batch does not count as using it: only `mark_used` does."""
    batches._cursor.runs_ahead = True


def mark_used(batch: sync.Batch, used: bool) -> None:
    """Tell the engine whether losing this batch should cost its samples an attempt."""
    assert batch._lease is not None
    batch._lease.mark_used(used)
