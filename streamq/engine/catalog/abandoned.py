"""Samples that a task waits for, and that nobody is making.

A sample is *abandoned* once its author has gone or a stage has dropped it, unless a stage has it in its queue, and so
may yet write what it lacks. Anybody may resume it. It is dropped once it cannot be used.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from itertools import islice
from operator import attrgetter

from streamq.engine.catalog.samples.authors import SILENT
from streamq.engine.catalog.samples.sample import Sample
from streamq.engine.catalog.tasks.task import StreamState, Task
from streamq.engine.slices import Work, at_once, each, empty, is_long, ordered, slices

REASON = "abandoned"
_SAMPLES_SEEN = 256
_SWEEP_EVERY_S = 0.25
_SCAN_S_PER_SAMPLE = 2e-5  # between scans, so that they take a small share of the time, however long the backlog
_SLICES_AT_ONCE = 16  # a look at a sample costs far less than a change


def unfinished(stream: StreamState) -> int:
    return sum(task.backlog.unfinished for task in stream.tasks.values())


def pause_s(stream: StreamState) -> float:
    """How long to wait after a look through the unfinished samples, before the next."""
    return unfinished(stream) * _SCAN_S_PER_SAMPLE


def abandoned(stream: StreamState) -> dict[Sample, None]:
    """Of a long backlog, as the last sweep found them."""
    if not stream.table.authors.some_gone:
        return {}
    return stream.table.abandoned if is_long(unfinished(stream) // _SLICES_AT_ONCE) else at_once(_find(stream))


def _find(stream: StreamState) -> Work[dict[Sample, None]]:
    """With the ready members of groups that are short of members, and whose authors have all gone."""
    tasks, found = stream.tasks.values(), dict[Sample, None]()
    for task in tasks if stream.table.authors.some_gone else ():
        stages, groups = None, task.backlog.ready.groups
        for some in slices(task.backlog.incomplete):
            if orphans := [sample for sample in some if sample.is_stranded]:
                stages = [stage for stage in tasks if may_feed(stage, task)] if stages is None else stages
                found.update((sample, None) for sample in orphans if not is_in_hand(sample, stages))
            yield len(some)
        for group in groups.forming.values():
            if len(group.members) + group.vacant < groups.size and all(s.is_orphan for s in group.members):
                found.update(dict.fromkeys(group.ready))
            yield len(group.members)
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


def resumable(stream: StreamState) -> Work[Iterator[Sample]]:
    """The abandoned samples that lack something themselves, the oldest first.

    Until a consumer joins, as after a restore, that is judged by the fields that the tasks last waited for.
    """
    tasks, by_age = stream.tasks.values(), attrgetter("seq")

    def seems_so(sample: Sample) -> bool:
        holders = [task for task in tasks if task.ledger.fields and not sample.done & task.ledger.bit]
        return sample.unsealed or bool(holders and not any(task.backlog.could_take(sample) for task in holders))

    if all(task.backlog.need is None for task in tasks):
        return (yield from ordered(stream.table.samples.values(), by_age, lambda s: s.is_orphan and seems_so(s)))
    found = yield from _find(stream)
    return (yield from ordered(found, by_age, lambda s: any(s in task.backlog.incomplete for task in tasks)))


def episodes(stream: StreamState) -> list[Sample]:
    """The abandoned samples that are unsealed, the oldest first. Only a resume could make them usable."""
    found = (s for s in abandoned(stream) if s.chunked and s.unsealed and s.is_orphan)
    awaited = (s for s in found if any(task.backlog.awaits(s) for task in stream.tasks.values()))
    return sorted(awaited, key=attrgetter("seq"))


def give_up(stream: StreamState, samples: list[Sample]) -> None:
    """Every task that waits for them drops them."""
    for task in stream.tasks.values():
        task.backlog.abandon([sample for sample in samples if task.backlog.awaits(sample)], REASON)


class Sweeper:
    def __init__(self) -> None:
        self._due = -math.inf

    def tick(self, stream: StreamState) -> Work[None]:
        """Drop what has gone stale, what a task has stopped waiting for, and in the end all the rest."""
        table, tasks = stream.table, stream.tasks.values()
        if not table.authors.some_gone or table.now < self._due:
            return
        graces = (consumer.options.finish_grace for task in tasks for consumer in task.consumers)
        is_over = table.closed and table.now - table.written_at >= min(graces, default=math.inf)
        table.swept_at, pause = table.now, max(_SWEEP_EVERY_S, pause_s(stream))
        reasons = table.authors.some_gone  # more may come between the slices
        found = yield from _find(stream)
        old, table.abandoned = table.abandoned, found
        yield from empty(old)
        for some in slices(found):
            for backlog in (task.backlog for task in tasks):
                backlog.abandon([s for s in some if backlog.awaits(s) and backlog.ready.is_stale([s])], REASON)
            give_up(stream, [s for s in some if any(task.backlog.gave_up_on(s) for task in tasks)])
            yield len(some)
        if is_over:  # but if nothing ever had a task's fields, one is likely misnamed, and its consumer must raise
            before = sum(task.ledger.held for task in tasks)
            is_sound = all(task.ledger.acked or task.backlog.leased or len(task.backlog.ready) for task in tasks)
            yield from each(
                found, lambda some: give_up(stream, [s for s in some if is_sound or s.unsealed or s.refused])
            )
            if sum(task.ledger.held for task in tasks) < before:
                table.written_at = table.now  # the stages can now take their last batches, which needs time
        some_gone = bool(found)
        for some in slices(() if found else (s for task in tasks for s in task.backlog.awaited())):
            if some_gone := any(sample.is_stranded for sample in some):
                break
            yield len(some)
        if not some_gone and table.authors.some_gone == reasons:
            table.authors.some_gone = 0
        self._due = table.now + pause
