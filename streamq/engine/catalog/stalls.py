"""Works out why a full engine is full, and whether anything that is running could ever make room."""

from __future__ import annotations

from collections.abc import Container, Iterable

from streamq.engine.catalog.abandoned import episodes
from streamq.engine.catalog.samples.sample import Sample
from streamq.engine.catalog.tasks.task import StreamState, Task

_HOLDERS_NAMED = 4


def holders(streams: Iterable[StreamState]) -> str:
    """Who holds the samples, the largest first."""
    found: list[tuple[int, str]] = []
    for stream in streams:
        count = len(stream.table.samples)
        if stream.keep:
            found.append((count, f"stream {stream.table.name!r} keeps {count} samples until they are deleted"))
        elif not stream.tasks:
            found.append((count, f"stream {stream.table.name!r} holds {count} samples and has no task yet"))
        else:
            found += [(task.ledger.held, _holding(task)) for task in stream.tasks.values()]
        for behind in (len(tap.queue) for tap in stream.table.recent.taps):
            found.append((behind, f"a recording of stream {stream.table.name!r} is {behind} samples behind"))
    named = [text for count, text in sorted(found, reverse=True)[:_HOLDERS_NAMED] if count]
    return "; ".join(named) or "no stream holds samples: the space is pinned by reads, copy=False views or reservations"


def _holding(task: Task) -> str:
    backlog = task.backlog
    facts = [f"{len(task.consumers)} consumers", f"{backlog.leased} leased"]
    facts += backlog.shortfalls()
    return f"{task.label} holds {task.ledger.held} samples ({', '.join(facts)})"


def deadlock(streams: Iterable[StreamState], completions_blocked: bool) -> str | None:
    """Describe a consumer that can never get its batch while the engine stays full, if nobody else can free space."""
    stuck: list[Task] = []
    for stream in streams:
        orphans = set(episodes(stream))
        here = [task for task in stream.tasks.values() if _is_stuck(task, completions_blocked, orphans)]
        floor = max((task.ledger.held for task in here), default=0)
        if any(_can_free(stream, task, floor, completions_blocked, task in here) for task in stream.tasks.values()):
            return None
        stuck += here
    stuck.sort(key=lambda task: task.ledger.held)
    return stuck[-1].explain(stuck[-1].starved()[0]) if stuck else None


def _is_stuck(task: Task, completions_blocked: bool, orphans: Container[Sample]) -> bool:
    """Whether a consumer is starved, and neither a group's deadline nor the missing fields would make up its batch."""
    sizes, ready = [consumer.options.batch_size or 1 for consumer in task.starved()], task.backlog.ready
    if any(consumer.options.max_wait is not None for consumer in task.starved()) and ready.count:
        return False
    if not sizes or (ready.groups.forming and ready.options.group_deadline is not None):
        return False
    coming = 0 if completions_blocked else task.backlog.completable(0, orphans)
    return not coming or ready.count + coming < min(sizes)


def _can_free(stream: StreamState, task: Task, floor: int, completions_blocked: bool, is_stuck: bool) -> bool:
    """`floor` is what the stream's stuck tasks hold: acknowledging only those samples frees nothing."""
    if task.backlog.leased:
        return True
    if task.starved():
        return not is_stuck
    if not task.consumers:
        return not stream.keep and task.ledger.held > floor
    size = 1 if stream.table.closed else min(consumer.options.batch_size or 1 for consumer in task.consumers)
    return task.ledger.held > floor and (len(task.backlog.ready) if completions_blocked else task.ledger.held) >= size
