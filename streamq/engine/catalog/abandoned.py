"""Samples that a task waits for, and that nobody is making.

A sample is *abandoned* once its author has gone, unless another task has it in hand or in its queue, and so may yet
write what it lacks. Anybody may resume it. It is dropped once it cannot be used.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

from streamq.engine.catalog.samples.authors import SILENT
from streamq.engine.catalog.samples.sample import Sample
from streamq.engine.catalog.tasks.task import StreamState, Task

REASON = "abandoned"
_SWEEP_EVERY_S = 0.25
_SWEEP_S_PER_SAMPLE = 2e-5  # so that sweeping takes a small share of the loop's time, however long the backlog


def abandoned(stream: StreamState) -> dict[Sample, None]:
    """With the ready members of groups that are short of members, and whose authors have all gone."""
    if not stream.table.authors.some_gone:
        return {}
    tasks, found = stream.tasks.values(), dict[Sample, None]()
    open_tasks = [task for task in tasks if task.consumers]
    for task in tasks:
        found.update((s, None) for s in task.backlog.incomplete if s.is_orphan and not _is_in_hand(s, open_tasks))
        groups = task.backlog.ready.groups
        for group in groups.forming.values():
            if len(group.members) + group.vacant < groups.size and all(s.is_orphan for s in group.members):
                found.update(dict.fromkeys(group.ready))
    return found


def _is_in_hand(sample: Sample, tasks: Iterable[Task]) -> bool:
    if sample.unsealed or sample.author is SILENT:
        return False
    return any(not sample.done & task.ledger.bit and sample not in task.backlog.incomplete for task in tasks)


def resumable(stream: StreamState) -> list[Sample]:
    """The abandoned samples that lack something themselves, the oldest first. With no task yet, the unsealed ones."""
    backlogs = [task.backlog for task in stream.tasks.values()]
    found = {s for s in abandoned(stream) if any(s in backlog.incomplete for backlog in backlogs)}
    if all(backlog.need is None for backlog in backlogs):
        found.update(s for s in stream.table.samples.values() if s.unsealed and s.is_orphan)
    return sorted(found, key=lambda sample: sample.seq)


def episodes(stream: StreamState) -> list[Sample]:
    """The abandoned samples that are unsealed, the oldest first. Only a resume could make them usable."""
    return sorted((sample for sample in abandoned(stream) if sample.unsealed), key=lambda sample: sample.seq)


def give_up(stream: StreamState, samples: list[Sample]) -> None:
    """Every task that waits for them drops them."""
    for task in stream.tasks.values():
        task.backlog.abandon([sample for sample in samples if task.backlog.awaits(sample)], REASON)


class Sweeper:
    def __init__(self) -> None:
        self._due = -math.inf

    def tick(self, stream: StreamState) -> None:
        """Drop what has gone stale, what a task has stopped waiting for, and in the end what was never sealed."""
        table, tasks = stream.table, stream.tasks.values()
        graces = (consumer.options.finish_grace for task in tasks for consumer in task.consumers)
        is_over = table.closed and table.now - table.written_at >= min(graces, default=math.inf)
        if not table.authors.some_gone or (table.now < self._due and not is_over):
            return
        waited_for = sum(task.backlog.unfinished for task in tasks)
        self._due = table.now + max(_SWEEP_EVERY_S, waited_for * _SWEEP_S_PER_SAMPLE)
        found = list(abandoned(stream))
        for task in tasks:
            backlog = task.backlog
            backlog.abandon([s for s in found if backlog.awaits(s) and backlog.ready.is_stale([s])], REASON)
        give_up(stream, [s for s in found if any(task.backlog.gave_up_on(s) for task in tasks)])
        if is_over and (unsealed := [sample for sample in found if sample.unsealed and not sample.gone]):
            before = sum(task.ledger.held for task in tasks)
            give_up(stream, unsealed)
            if sum(task.ledger.held for task in tasks) < before:
                table.written_at = table.now  # the stages can now take their last batches, which needs time
        table.authors.some_gone = bool(found) or any(s.is_orphan for task in tasks for s in task.backlog.awaited())
