"""Where each sample of a stream stands for one task: incomplete, ready, leased, acknowledged or dropped."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from streamq.engine.journal.records import Done, Tried
from streamq.engine.records import Sample, Unit
from streamq.engine.selection import Fifo
from streamq.engine.table import Table

_LOOKAHEAD_SAMPLES = 20_000


class Backlog:
    """Kept incrementally. At all times, admitted == acked + dropped + held."""

    def __init__(self, task: str, table: Table, bit: int) -> None:
        self._task = task
        self._table = table
        self.bit = bit
        self.need: int | None = None  # the fields that make a sample ready; unknown before the first consumer
        self.ready = Fifo(self._position)
        self.incomplete: dict[Sample, None] = {}
        self._masks: Counter[int] = Counter()  # how many incomplete samples have each set of fields
        self.attempts: dict[Sample, int] = {}
        self.admitted = len(table.samples)
        self.leased = self.acked = self.redelivered = 0
        self.dropped: Counter[str] = Counter()

    @property
    def held(self) -> int:
        return self.admitted - self.acked - self.dropped.total()

    def bind(self, need: int) -> None:
        """Set the fields that the task reads. This is the one scan of the backlog. No lease may be out."""
        self.need = need
        self.ready, self.incomplete, self._masks = Fifo(self._position), {}, Counter()
        self._file(sorted((s for s in self._table.samples.values() if not s.done & self.bit), key=self._position))

    def written(self, created: list[Sample], grown: list[tuple[Sample, int]]) -> None:
        self.admitted += len(created)
        need = self.need
        if need is None:
            return
        changed = []
        for sample, before in grown:
            if sample in self.incomplete:
                self._masks[before] -= 1
                if need & ~sample.mask:
                    self._masks[sample.mask] += 1
                else:
                    del self.incomplete[sample]
                    changed.append(sample)
        self._file(sorted(created + changed, key=self._position) if created and changed else created or changed)

    def lease(self, samples: Sequence[Sample]) -> None:
        self.leased += len(samples)
        for sample in samples:
            sample.leased |= self.bit

    def ack(self, samples: Sequence[Sample]) -> None:
        self.conclude(self._unlease(samples), None)

    def give_back(self, samples: Sequence[Sample], attempts_max: int | None) -> list[Sample]:
        """With `attempts_max` this costs an attempt. Returns the samples that have none left, which are dropped."""
        samples, spent = self._unlease(samples), []
        if attempts_max is not None:
            self.count_attempt(samples)
            spent = [sample for sample in samples if self.attempts[sample] >= attempts_max]
            samples = [sample for sample in samples if self.attempts[sample] < attempts_max]
            self.conclude(spent, "max_attempts")
        self.ready.restore(samples)
        return spent

    def drop(self, samples: Sequence[Sample], reason: str) -> list[Sample]:
        """Give up on samples, wherever they stand. Returns those that the task was not yet done with."""
        samples = [sample for sample in samples if not sample.done & self.bit]
        for sample in samples:
            if sample.leased & self.bit:
                self._unlease([sample])
            elif sample in self.incomplete:
                del self.incomplete[sample]
                self._masks[sample.mask] -= 1
            elif self.need is not None:
                self.ready.discard(sample)
        self.conclude(samples, reason)
        return samples

    def count_attempt(self, samples: Sequence[Sample]) -> None:
        self.attempts.update((sample, self.attempts.get(sample, 0) + 1) for sample in samples)
        self.redelivered += len(samples)
        if self._table.journalled:
            self._table.log(Tried(self._table.name, self._task, [sample.key for sample in samples]))

    def conclude(self, samples: Sequence[Sample], dropped: str | None) -> None:
        """The task is done with samples that are in none of its queues: acknowledged, or `dropped` for a reason."""
        if not samples:
            return
        if dropped is None:
            self.acked += len(samples)
        else:
            self.dropped[dropped] += len(samples)
            self.redelivered -= len(samples) * (dropped == "max_attempts")
        if self.attempts:
            for sample in samples:
                self.attempts.pop(sample, None)
        if self._table.journalled:
            self._table.log(Done(self._table.name, self._task, [sample.key for sample in samples], dropped))
        self._table.mark_done(samples, self.bit)

    def upcoming(self) -> Iterator[Unit]:
        """The units that the task will read, the soonest first, some of them more than once."""
        need, last = self.need or 0, None
        for sample in islice(self.ready, _LOOKAHEAD_SAMPLES):
            for unit in sample.parts[::2]:
                if unit is not last and unit.mask & need:
                    yield (last := unit)

    def lacking(self) -> dict[str, int]:
        """For each field that is holding samples up, how many."""
        lacking: Counter[str] = Counter()
        self._masks = +self._masks
        for mask, count in self._masks.items():
            lacking.update(dict.fromkeys(self.lacks(mask), count))
        return dict(lacking)

    def lacks(self, mask: int) -> list[str]:
        return self._table.schema.names((self.need or 0) & ~mask)

    def stats(self, now: float) -> dict[str, Any]:
        oldest = next(iter(self.incomplete), None)
        return {
            "admitted": self.admitted,
            "held": self.held,
            "incomplete": len(self.incomplete),
            "ready": len(self.ready),
            "leased": self.leased,
            "acked": self.acked,
            "dropped": dict(self.dropped),
            "redelivered": self.redelivered,
            "lacking": self.lacking(),
            "oldest_incomplete": oldest
            and {"key": oldest.key, "age_s": now - oldest.born, "lacks": self.lacks(oldest.mask)},
        }

    def _position(self, sample: Sample) -> int:
        return sample.ready_seq(self.need or 0) if sample.grown else sample.seq

    def _file(self, samples: list[Sample]) -> None:
        need = self.need or 0
        ready = [sample for sample in samples if sample.mask & need == need]
        self.ready.add(ready)
        if len(ready) < len(samples):
            waiting = [sample for sample in samples if sample.mask & need != need]
            self.incomplete.update(dict.fromkeys(waiting))
            self._masks.update(sample.mask for sample in waiting)

    def _unlease(self, samples: Sequence[Sample]) -> list[Sample]:
        """Samples that were dropped while they were out, as by a delete, have left their lease already."""
        bit = self.bit
        out = [sample for sample in samples if sample.leased & bit]
        for sample in out:
            sample.leased ^= bit
        self.leased -= len(out)
        return out
