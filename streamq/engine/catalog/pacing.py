"""Decides whether producers may start on more samples. Two rules apply to each task that has `max_staleness`.

1. What is being made, or can still be trained on, may run `max_staleness + 1` versions' worth ahead of the trainer.
2. A trainer that waits gets whatever it lacks, counting only the samples that will reach it with no new ones.

So a stage that waits to fill its batch, or a worker that has gone, costs some extra samples, and never a hang.
"""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass
from itertools import islice

from streamq.engine.catalog.abandoned import abandoned, is_in_hand, may_feed, unfinished
from streamq.engine.catalog.samples.authors import SILENT
from streamq.engine.catalog.samples.sample import Sample
from streamq.engine.catalog.tasks.task import StreamState, Task

_QUICK_SAMPLES_MAX = 64  # unfinished ones, that are worth looking through after every change
_UNMEASURED_SAMPLES_MAX = 1024  # that are made at once for a token budget, before any length is known
_SILENCE_S = 30.0
_WITNESSES = 16


@dataclass(slots=True)
class Allowance:
    task: Task
    ahead: int
    limit: int
    lacking: int = 0  # for the batch that its trainer waits for

    def allows(self, samples: int) -> bool:
        return self.ahead <= 0 or self.ahead + samples <= self.limit or self.lacking > 0

    def spend(self, samples: int) -> None:
        self.ahead += samples
        self.lacking -= samples


def allowances(stream: StreamState, *, thorough: bool) -> list[Allowance]:
    """Unless `thorough`, a long backlog is not looked through, and all of it counts as coming."""
    tasks = _trainers(stream)
    tasks = [task for task in tasks if task.consumers] or tasks
    thorough = thorough or unfinished(stream) <= _QUICK_SAMPLES_MAX
    orphans = abandoned(stream) if thorough and tasks else None
    return [_allowance(stream, task, orphans) for task in tasks]


def _trainers(stream: StreamState) -> list[Task]:
    return [task for task in stream.tasks.values() if task.options and task.options.max_staleness is not None]


def explain(stream: StreamState, samples: int) -> str:
    if not (found := allowances(stream, thorough=True)):
        return "no consumer with max_staleness= has joined, so there is no distance to keep yet"
    for allowance in found:
        task = allowance.task
        if task.options is not None and not allowance.allows(samples):
            starved = task.starved()
            return (
                f"{allowance.ahead} samples are made or being made ahead of version {stream.table.version}, and "
                f"max_staleness={task.options.max_staleness} allows {allowance.limit}; "
                + (
                    task.explain(starved[0])
                    if starved
                    else f"{task.label} has to take a batch and advance() the version"
                )
            )
    return "other producers were ahead"


def _allowance(stream: StreamState, task: Task, orphans: dict[Sample, None] | None) -> Allowance:
    ledger, backlog, authors = task.ledger, task.backlog, stream.table.authors
    assert task.options is not None
    ahead = authors.promised + ledger.admitted - ledger.dropped.total() - ledger.trained - backlog.stragglers()
    ahead -= backlog.held_up_by(orphans or ())
    if (batch := backlog.ready.batch_samples(task.options)) is None:  # so the first samples are all made at once
        limit = _UNMEASURED_SAMPLES_MAX if ahead <= authors.granted else 0
    else:
        limit = task.samples_allowed(batch)
    allowance = Allowance(task, ahead, limit)
    if orphans is not None and task.starved():
        allowance.lacking = _lacking(task, _blocked(stream, task, orphans), authors.promised)
    return allowance


def _lacking(task: Task, blocked: Container[Sample], promised: int) -> int:
    """New samples that a starved consumer needs, beside the `promised` ones."""
    ready, wanted = task.backlog.ready, [consumer.options for consumer in task.starved()]
    batch = min(ready.batch_samples(options) or 1 for options in wanted)
    least = int(any(options.max_tokens for options in wanted))  # as the size of its batch is only an estimate
    return max(batch - ready.count, least) - promised - task.backlog.completable(promised, blocked)


def _blocked(stream: StreamState, trainer: Task, orphans: dict[Sample, None]) -> set[Sample]:
    """The orphans, and the samples in each stage that cannot fill its batch, perhaps because of another such."""
    blocked, promised = set(orphans), stream.table.authors.promised
    stages = [task for task in stream.tasks.values() if task is not trainer and task.starved()]
    stages = [stage for stage in stages if may_feed(stage, trainer)] if trainer.backlog.incomplete else []
    for stage in stages:  # what the trainer has given up may be very slow, or never come
        blocked.update(sample for sample in stage.backlog.incomplete if sample.done & trainer.ledger.bit)
    while stuck := [stage for stage in stages if _lacking(stage, blocked, promised) > 0]:
        for stage in stuck:
            blocked.update(stage.backlog.ready)
            stages.remove(stage)
    return blocked


def _unattended(stream: StreamState, trainer: Task) -> list[Sample]:
    """What it waits for, and no stage is working on or will get to. A stage may take long over each batch."""
    busy = [task for task in stream.tasks.values() if task.backlog.leased and not task.starved()]
    busy = [stage for stage in busy if may_feed(stage, trainer)]
    return [s for s in trainer.backlog.awaited() if not (s.leased or s.author is SILENT or is_in_hand(s, busy))]


class Silence:
    """The last resort, for a writer that is there but has stopped: when everything waits, its samples are abandoned.

    If they turn out to be merely slow, it waits twice as long as they took before it does that again.
    """

    def __init__(self) -> None:
        self._patience_s = _SILENCE_S
        self._since = self._seq = 0.0
        self._witnesses: list[tuple[Sample, int, float]] = []  # each with its fields then, and since when it was silent

    def tick(self, stream: StreamState, producers_wait: bool) -> None:
        table = stream.table
        if slow := [since for sample, mask, since in self._witnesses if sample.mask != mask]:
            self._patience_s, self._witnesses = max(self._patience_s, 2 * (table.now - min(slow))), []
        paced = _trainers(stream) if producers_wait and not table.authors.granted else []
        starved = [task for task in paced if task.starved()]
        if not starved or table.seq != self._seq:
            self._since, self._seq = table.now, table.seq
        elif table.now - self._since >= self._patience_s:
            silent = [sample for task in starved for sample in _unattended(stream, task)]
            for sample in silent:
                sample.author = SILENT
            self._witnesses = self._witnesses[-_WITNESSES:] + [(s, s.mask, self._since) for s in islice(silent, 4)]
            table.authors.some_gone += 1
            self._since = table.now
