"""Decides whether producers may start on more samples without running more than `max_staleness` versions ahead."""

from __future__ import annotations

from streamq.engine.catalog.tasks.task import StreamState, Task


def holding_back(stream: StreamState, permitted: int, wanted: int) -> str | None:
    """Why `wanted` more samples must wait, beside the `permitted` that are being made; or None if they need not."""
    tasks = [task for task in stream.tasks.values() if task.options and task.options.max_staleness is not None]
    if not tasks:
        return "no consumer with max_staleness= has joined, so there is no distance to keep yet"
    return next(filter(None, (_too_far_ahead(task, stream.table.version, permitted, wanted) for task in tasks)), None)


def _too_far_ahead(task: Task, version: int, permitted: int, wanted: int) -> str | None:
    """Allow one batch for each version. A trainer that takes more would starve, so let through what it lacks."""
    options, ledger, backlog = task.options, task.ledger, task.backlog
    assert options is not None and options.max_staleness is not None
    batch = options.batch_size or backlog.last_batch
    ahead = permitted + ledger.admitted - ledger.dropped.total() - ledger.trained - backlog.stragglers()
    if ahead <= 0 or ahead + wanted <= (options.max_staleness + 1) * batch:
        return None
    starved, lacking = task.starved(), max(batch - backlog.ready.count, 1)
    if starved and permitted < lacking and permitted + backlog.completable(permitted) < lacking:
        return None
    return (
        f"{ahead} samples are made or being made ahead of version {version}, and max_staleness={options.max_staleness} "
        f"allows {(options.max_staleness + 1) * batch}; "
        + (task.explain(starved[0]) if starved else f"{task.label} has to take a batch and advance() the version")
    )
