"""What a task has done with a stream's samples. It is journalled, and outlasts consumers and their options."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from streamq.engine.catalog import records as r
from streamq.engine.catalog.samples.sample import Sample
from streamq.engine.catalog.samples.table import Table
from streamq.engine.catalog.standings import Standings
from streamq.protocol.messages import Drop

_NUMBERS = "admitted", "acked", "redelivered", "reused", "next_step", "trained"  # stored under the same names
TaskRecord = r.Done | r.Tried | r.Used | r.Gapped | r.Dealt | r.Ranked | r.Rejected | r.Alarmed | r.Unseen | r.Needed
_UNSEEN_MAX = 65536


@dataclass(eq=False, slots=True)
class Loss:
    """Samples that a task will never get, and that one of its consumers, or each of its ranks, must be told of."""

    id: int
    why: str
    keys: list[str]
    step: int | None = None  # before which the ranks raise it, once any has


class Gap(NamedTuple):
    """What is remembered of a group that could not be whole."""

    vacant: int  # members that it is delivered without
    owed: int  # members that are yet to arrive, too late
    at: float


class Ledger:
    """At all times, admitted == acked + dropped + held."""

    def __init__(self, task: str, table: Table, bit: int) -> None:
        self.task = task
        self.label = f"task {task!r} of stream {table.name!r}"
        self.bit = bit
        self._table = table
        self.admitted = len(table.samples)
        self.acked = self.redelivered = self.reused = 0
        self.dropped: Counter[str] = Counter()
        self.groups: Counter[str] = Counter()  # that were dropped, by reason, or "partial"
        self.attempts: dict[Sample, int] = {}
        self.uses: dict[Sample, int] = {}
        self.gaps: dict[str, Gap] = {}  # by group, the least recently changed first
        self.steps: dict[int, list[list[Sample]]] = {}  # each rank's share, once any rank has taken its own
        self.next_step = 0
        self.fields: list[str] = []  # that its latest consumer waited for
        self.grouping = ""  # the options that the steps' groups were formed by, if known
        self.doomed: dict[Sample, str] = {}  # and the reason that each is dropped for, once its lease or step is over
        self.unseen: deque[Drop] = deque(maxlen=_UNSEEN_MAX)  # whose groups are yet to be known
        self.losses: dict[int, Loss] = {}  # that are yet to be raised, oldest first
        self.last_loss = 0
        self.standings = Standings(task, table)
        self.trained = 0  # samples that had been taken when the version last advanced

    @property
    def held(self) -> int:
        return self.admitted - self.acked - self.dropped.total()

    def count_attempt(self, samples: Sequence[Sample]) -> None:
        self.attempts.update((sample, self.attempts.get(sample, 0) + 1) for sample in samples)
        self.redelivered += len(samples)
        if self._table.journalled:
            self._table.log(r.Tried(self._table.name, self.task, _keys(samples)))

    def count_use(self, samples: Sequence[Sample]) -> None:
        for sample in samples:
            self.uses[sample] = self.uses.get(sample, 0) + 1
            self.attempts.pop(sample, None)
        self.reused += len(samples)
        if samples and self._table.journalled:
            self._table.log(r.Used(self._table.name, self.task, _keys(samples)))

    def conclude(self, samples: Sequence[Sample], dropped: str | None, group: Any = None) -> None:
        """The task is done with samples that are in none of its queues: acknowledged, or `dropped` for a reason."""
        if not samples and group is None:
            return
        table = self._table
        if group is not None:
            self.groups[dropped or "partial"] += 1
        if dropped is None:
            self.acked += len(samples)
        else:
            self.dropped.update({dropped: len(samples)} if samples else {})
            self.redelivered -= len(samples) * (dropped == "max_attempts")
            if dropped != "deleted":
                for drop in self.describe(samples, dropped, group):
                    table.drops.add(drop)
            for sample in samples if dropped != "evicted" else ():
                sample.refused |= self.bit
            table.authors.some_gone += 1
        for counts in (self.attempts, self.uses, self.doomed):
            for sample in samples if counts else ():
                counts.pop(sample, None)
        if table.journalled:
            table.log(r.Done(table.name, self.task, _keys(samples), dropped, group))
        table.mark_done(samples, self.bit, dropped == "deleted")

    def describe(self, samples: Sequence[Sample], reason: str, group: Any = None) -> list[Drop]:
        """Samples that were marked failed are listed apart, by what their writers said."""
        by_detail: dict[str | None, list[Sample]] = {} if samples else {None: []}
        for sample in samples:
            by_detail.setdefault(sample.failure, []).append(sample)
        return [
            Drop(self.task, reason, _keys(some), [s.tags or {} for s in some], None if index else group, detail)
            for index, (detail, some) in enumerate(by_detail.items())
        ]

    def note_unseen(self, drops: list[Drop]) -> None:
        """With no `drops`, they have all been seen to."""
        self.unseen.extend(drops) if drops else self.unseen.clear()
        self._table.log(r.Unseen(self._table.name, self.task, drops))

    def set_gap(self, group: str, vacant: int, owed: int) -> None:
        old = self.gaps.pop(group, None)
        if vacant or owed:
            self.gaps[group] = Gap(vacant, owed, self._table.now)
        if (old[:2] if old else (0, 0)) != (vacant, owed):
            self._table.log(r.Gapped(self._table.name, self.task, group, vacant, owed))

    def set_step(self, step: int, shares: list[list[Sample]]) -> None:
        """With no shares, the step is over."""
        if shares:
            self.steps[step], self.next_step = shares, max(self.next_step, step + 1)
            self.standings.acked.setdefault(step, set())
        else:
            del self.steps[step], self.standings.acked[step]
        if self._table.journalled:
            self._table.log(r.Dealt(self._table.name, self.task, step, self._keys_held(shares), self.grouping))

    def set_fields(self, fields: list[str]) -> None:
        if fields != self.fields:
            self.fields = fields
            self._table.log(r.Needed(self._table.name, self.task, fields))

    def doom(self, samples: Sequence[Sample], reason: str) -> None:
        if samples := [sample for sample in samples if not (sample.done & self.bit or sample in self.doomed)]:
            self.doomed.update(dict.fromkeys(samples, reason))
            self._table.log(r.Rejected(self._table.name, self.task, _keys(samples), reason))

    def set_loss(self, id: int, why: str | None, keys: list[str], step: int | None = None) -> None:
        """Start a loss, add keys to it, or place it before a step. With no `why`, it has been raised."""
        if why is None:
            del self.losses[id]
        else:
            loss = self.losses.setdefault(id, Loss(id, why, []))
            loss.keys += keys
            loss.step, self.last_loss = step, max(self.last_loss, id)
        if step is None:
            self.standings.raised.pop(id, None)
        else:
            self.standings.raised[id] = set()
        self._table.log(r.Alarmed(self._table.name, self.task, id, why, keys, step))

    def _keys_held(self, shares: list[list[Sample]]) -> list[list[str]]:
        return [[sample.key for sample in share if not sample.done & self.bit] for share in shares]

    def image(self) -> r.TaskImage:
        return r.TaskImage(
            name=self.task,
            **{name: getattr(self, name) for name in _NUMBERS},
            dropped=dict(self.dropped),
            groups=dict(self.groups),
            attempts={sample.key: count for sample, count in self.attempts.items()},
            uses={sample.key: count for sample, count in self.uses.items()},
            gaps={group: (gap.vacant, gap.owed) for group, gap in self.gaps.items()},
            steps={step: self._keys_held(shares) for step, shares in self.steps.items()},
            rejected=_keys(self.doomed),
            reasons={sample.key: reason for sample, reason in self.doomed.items()},
            unseen=list(self.unseen),
            grouping=self.grouping if self.steps else "",
            fields=self.fields,
            alarms={id: (loss.why, list(loss.keys)) for id, loss in self.losses.items()},
            last_alarm=self.last_loss,
            alarm_steps={id: loss.step for id, loss in self.losses.items() if loss.step is not None},
            ranks=self.standings.image(),
        )

    def load(self, image: r.TaskImage) -> None:
        """The reverse of `image`, for a new ledger whose table has its samples."""
        samples, lookup = self._table.samples, self._table.lookup
        for name in _NUMBERS:
            setattr(self, name, getattr(image, name))
        self.dropped, self.groups, self.last_loss = Counter(image.dropped), Counter(image.groups), image.last_alarm
        self.attempts = {samples[key]: count for key, count in image.attempts.items() if key in samples}
        self.uses = {samples[key]: count for key, count in image.uses.items() if key in samples}
        self.doomed = {sample: image.reasons.get(sample.key, "rejected") for sample in lookup(image.rejected)}
        self.unseen.extend(image.unseen)
        self.grouping, self.fields = image.grouping, image.fields
        for group, gap in image.gaps.items():
            self.set_gap(group, *gap)
        for step, shares in image.steps.items():
            self.set_step(step, list(map(lookup, shares)))
        for id, (why, keys) in image.alarms.items():
            self.set_loss(id, why, keys, image.alarm_steps.get(id))
        for note in image.ranks:
            self.standings.note(*note)

    def apply(self, record: TaskRecord) -> None:
        """Make again the change that logged this record."""
        lookup = self._table.lookup
        match record:
            case r.Done():
                self.conclude(lookup(record.keys), record.dropped, record.group)
            case r.Tried():
                self.count_attempt(lookup(record.keys))
            case r.Used():
                self.count_use(lookup(record.keys))
            case r.Gapped():
                self.set_gap(record.group, record.vacant, record.owed)
            case r.Dealt():
                self.grouping = record.grouping
                self.set_step(record.step, list(map(lookup, record.shares)))
            case r.Ranked():
                self.standings.note(record.event, record.seats, record.number)
            case r.Rejected():
                self.doom(lookup(record.keys), record.reason)
            case r.Unseen():
                self.note_unseen(record.drops)
            case r.Needed():
                self.set_fields(record.fields)
            case r.Alarmed():
                self.set_loss(record.alarm, record.why, record.keys, record.step)

    def stats(self) -> dict[str, Any]:
        return {
            "admitted": self.admitted,
            "held": self.held,
            "acked": self.acked,
            "dropped": dict(self.dropped),
            "redelivered": self.redelivered,
            "reused": self.reused,
            "broken_groups": dict(self.groups),
        }


def _keys(samples: Iterable[Sample]) -> list[str]:
    return [sample.key for sample in samples]
