"""Samples that a task waits for, and that nobody is making.

A sample is *abandoned* once its author has gone or a stage has dropped it, unless a stage has it in its queue, and so
may yet write what it lacks. Anybody may resume it. It is dropped once it cannot be used.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from itertools import islice

from streamq.engine.catalog.samples.authors import SILENT
from streamq.engine.catalog.samples.sample import Sample
from streamq.engine.catalog.tasks.task import StreamState, Task

REASON = "abandoned"
_SAMPLES_SEEN = 256
_SWEEP_EVERY_S = 0.25
SCAN_S_PER_SAMPLE = 2e-5  # between scans, so that they take a small share of the loop's time, however long the backlog


def abandoned(stream: StreamState) -> dict[Sample, None]:
    """With the ready members of groups that are short of members, and whose authors have all gone."""
    if not stream.table.authors.some_gone:
        return {}
    tasks, found = stream.tasks.values(), dict[Sample, None]()
    for task in tasks:
        if orphans := [sample for sample in task.backlog.incomplete if sample.is_stranded]:
            stages = [stage for stage in tasks if may_feed(stage, task)]
            found.update((sample, None) for sample in orphans if not is_in_hand(sample, stages))
        groups = task.backlog.ready.groups
        for group in groups.forming.values():
            if len(group.members) + group.vacant < groups.size and all(s.is_orphan for s in group.members):
                found.update(dict.fromkeys(group.ready))
    return found


def may_feed(stage: Task, task: Task) -> bool:
    """Whether `task` may wait for what `stage` writes. It does not, if a sample is complete before `stage` has it."""
    need, waiting = task.backlog.need or 0, islice(stage.backlog.ready, _SAMPLES_SEEN)
    # One that is delivered again, after a failure or a restore, may have been completed by this very stage.
    return all(need & ~s.mask or s.is_orphan or s in stage.ledger.attempts for s in waiting)


def is_in_hand(sample: Sample, tasks: Iterable[Task]) -> bool:
    if sample.unsealed or sample.author is SILENT:
        return False
    return any(not sample.done & task.ledger.bit and task.backlog.could_take(sample) for task in tasks)


def resumable(stream: StreamState) -> list[Sample]:
    """The abandoned samples that lack something themselves, the oldest first.

    Until a consumer joins, as after a restore, that is judged by the fields that the tasks last waited for.
    """
    tasks = stream.tasks.values()
    found = {s for s in abandoned(stream) if any(s in task.backlog.incomplete for task in tasks)}
    if all(task.backlog.need is None for task in tasks):
        for sample in (sample for sample in stream.table.samples.values() if sample.is_orphan):
            holders = [task for task in tasks if task.ledger.fields and not sample.done & task.ledger.bit]
            if sample.unsealed or (holders and not any(task.backlog.could_take(sample) for task in holders)):
                found.add(sample)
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
        """Drop what has gone stale, what a task has stopped waiting for, and in the end all the rest."""
        table, tasks = stream.table, stream.tasks.values()
        if not table.authors.some_gone or table.now < self._due:
            return
        graces = (consumer.options.finish_grace for task in tasks for consumer in task.consumers)
        is_over = table.closed and table.now - table.written_at >= min(graces, default=math.inf)
        table.swept_at = table.now
        waited_for = sum(task.backlog.unfinished for task in tasks)
        self._due = table.now + max(_SWEEP_EVERY_S, waited_for * SCAN_S_PER_SAMPLE)
        found = list(abandoned(stream))
        for task in tasks:
            backlog = task.backlog
            backlog.abandon([s for s in found if backlog.awaits(s) and backlog.ready.is_stale([s])], REASON)
        give_up(stream, [s for s in found if any(task.backlog.gave_up_on(s) for task in tasks)])
        if is_over:  # but if nothing ever had a task's fields, one is likely misnamed, and its consumer must raise
            before = sum(task.ledger.held for task in tasks)
            is_sound = all(task.ledger.acked or task.backlog.leased or len(task.backlog.ready) for task in tasks)
            give_up(stream, [sample for sample in found if is_sound or sample.unsealed or sample.refused])
            if sum(task.ledger.held for task in tasks) < before:
                table.written_at = table.now  # the stages can now take their last batches, which needs time
        table.authors.some_gone = bool(found) or any(s.is_stranded for task in tasks for s in task.backlog.awaited())
