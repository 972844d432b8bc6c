"""Where each sample that a task still holds stands: incomplete, ready or leased."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Any

from streamq.engine.catalog.batching.fifo import ReadyQueue
from streamq.engine.catalog.batching.ready import ReadyItems
from streamq.engine.catalog.batching.selector import GuardedSelector
from streamq.engine.catalog.ledger import Ledger
from streamq.engine.catalog.samples.sample import Sample, Unit
from streamq.engine.catalog.samples.table import Table, Written
from streamq.engine.catalog.tasks.leases import Loss
from streamq.protocol.messages import ConsumeOptions

_LOOKAHEAD_SAMPLES = 20_000


class Backlog:
    """Kept incrementally. Ready samples wait in a plain queue, or in a lineup if the task's options call for one."""

    def __init__(self, ledger: Ledger, table: Table) -> None:
        self.ledger = ledger
        self._table = table
        self._bit = ledger.bit
        self.need: int | None = None  # the fields that make a sample ready; unknown before the first consumer
        self._tag: str | None = None  # and the tag
        self.lineup: ReadyItems | None = None
        self.ready: ReadyQueue | ReadyItems = ReadyQueue(self._position)
        self.incomplete: dict[Sample, None] = {}
        self._masks: Counter[int] = Counter()  # how many incomplete samples have each set of fields
        self.leased = 0
        self.unoffered: list[Loss] = []  # the ledger's losses that are not dealt

    def bind(self, need: int, options: ConsumeOptions, selector: GuardedSelector | None) -> None:
        """Set what the task reads, and how. This is the one scan of the backlog."""
        self.need, self._tag = need, options.group_by
        self.lineup = None if selector is None else ReadyItems(options, need, self._table, self.ledger, selector)
        self.ready = ReadyQueue(self._position) if self.lineup is None else self.lineup
        self.incomplete, self._masks = {}, Counter()
        held = sorted((s for s in self._table.samples.values() if not s.done & self._bit), key=self._position)
        if self.lineup is not None and self.leased:
            for share in chain.from_iterable(self.ledger.steps.values()):
                self.lineup.adopt([sample for sample in share if sample.leased & self._bit])
            held = [sample for sample in held if not sample.leased & self._bit]
        self._file(held)
        self.drop([sample for sample in held if sample.failure is not None], "failed")

    def written(self, written: Written) -> None:
        created = written.created
        self.ledger.admitted += len(created)
        if self.need is None:
            return
        completed, others = [], []
        for sample, before in written.updated:
            if sample in self.incomplete:
                self._masks[before] -= 1
                if self._is_ready(sample):
                    del self.incomplete[sample]
                    completed.append(sample)
                    continue
                self._masks[sample.mask] += 1
            if not sample.done & self._bit:
                others.append(sample)
        self._file(sorted(created + completed, key=self._position) if created and completed else created or completed)
        if self.lineup is not None:
            self.lineup.see(others)
            self.enforce()
        if written.failed:
            self.drop([sample for sample in written.failed if not sample.leased & self._bit], "failed")

    def pick(self, options: ConsumeOptions, flush: bool, nodes: Sequence[int | None]) -> list[list[Sample]]:
        """Lease a batch, as a share for the rank on each of `nodes`; or nothing."""
        if isinstance(self.ready, ReadyQueue):
            shares = [samples] if (samples := self.ready.pick(options.batch_size or 1, flush)) else []
        else:
            shares = self.ready.pick(options, flush, nodes)
            self.enforce()
        for share in shares:
            self.lease(share)
        return shares

    def lease(self, samples: Sequence[Sample]) -> None:
        self.leased += len(samples)
        for sample in samples:
            sample.leased |= self._bit

    def ack(self, samples: Sequence[Sample]) -> None:
        samples = self._unlease(samples)
        if self.lineup is None:
            self.ledger.conclude(samples, None)
        else:
            self.ledger.conclude(self.lineup.spend(samples), None)
            self.drop([sample for sample in samples if sample.failure is not None], "failed")

    def reject(self, samples: Sequence[Sample]) -> None:
        if self.lineup is None:
            self.drop(samples, "rejected")
        else:
            self.lineup.reject([sample for sample in samples if sample.leased & self._bit])
            self.enforce()

    def charge(self, samples: Sequence[Sample], attempts_max: int) -> None:
        """Count an attempt against leased samples, and drop those that have none left."""
        samples = [sample for sample in samples if sample.leased & self._bit]
        self.ledger.count_attempt(samples)
        spent = [sample for sample in samples if self.ledger.attempts[sample] >= attempts_max]
        self.lose(
            spent, "max_attempts", f"they were delivered max_attempts={attempts_max} times and never acknowledged"
        )

    def give_back(self, samples: Sequence[Sample]) -> None:
        self.drop([sample for sample in samples if sample.failure is not None], "failed")
        self.ready.restore(self._unlease(samples))
        self.enforce()

    def lose(self, samples: Sequence[Sample], reason: str, why: str) -> None:
        """Drop samples, and have the task raise `SampleLost` for them."""
        if keys := [sample.key for sample in samples if not sample.done & self._bit]:
            self._report_loss(keys, why)
            self.drop(samples, reason)

    def drop(self, samples: Sequence[Sample], reason: str) -> None:
        """Give up on samples, wherever they stand."""
        samples = [sample for sample in samples if not sample.done & self._bit]
        queued = self._unfile(samples)
        if isinstance(self.ready, ReadyItems):
            self.ready.discard(samples, reason)
        elif self.need is not None:
            self.ready.discard(queued)
        self.ledger.conclude(samples, reason)
        self.enforce()

    def enforce(self) -> None:
        """Conclude what the lineup has given up."""
        if self.lineup is None or not self.lineup.verdicts:
            return
        for samples, reason, group, why_lost in self.lineup.verdicts:
            samples = [sample for sample in samples if not sample.done & self._bit]
            self._unfile(samples)
            if why_lost is not None:
                self._report_loss([sample.key for sample in samples], why_lost)
            self.ledger.conclude(samples, reason, group)
        self.lineup.verdicts.clear()

    def _unlease(self, samples: Sequence[Sample]) -> list[Sample]:
        """Samples that were dropped while they were out, as by a delete, have left their lease already."""
        bit = self._bit
        out = [sample for sample in samples if sample.leased & bit]
        for sample in out:
            sample.leased ^= bit
        self.leased -= len(out)
        return out

    def upcoming(self) -> Iterator[Unit]:
        """The units that the task will read, the soonest first, some of them more than once."""
        need, last = self.need or 0, None
        for sample in islice(self.ready, _LOOKAHEAD_SAMPLES):
            for unit in sample.parts[::2] if sample.chunked is None else [unit for unit, _ in sample.rows()]:
                if unit is not last and unit.mask & need:
                    yield (last := unit)

    def places(self, samples: Sequence[Sample]) -> int:
        """How much of a batch these leased samples would fill."""
        return len(samples) if self.lineup is None else self.lineup.places(samples)

    def completable(self, promised: int = 0) -> int:
        """Samples that cannot be picked yet, but need no more than `promised` new keys to get there."""
        groups = None if self.lineup is None else self.lineup.groups
        if groups is None:
            return len(self.incomplete)
        untagged = len(self.incomplete) - (groups.members - groups.ready)
        return untagged + groups.completable(untagged + promised)

    def stragglers(self) -> int:
        """Samples that may be no more than the late members of groups that were given up."""
        groups = None if self.lineup is None else self.lineup.groups
        return 0 if groups is None else sum(len(group.members) for group in groups.late())

    def shed_stragglers(self) -> bool:
        groups = None if self.lineup is None else self.lineup.groups
        shed = groups is not None and groups.shed(self._table.now)
        self.enforce()
        return shed

    def lacking(self) -> dict[str, int]:
        """For each field that is holding samples up, how many."""
        lacking: Counter[str] = Counter()
        self._masks = +self._masks
        for mask, count in self._masks.items():
            lacking.update(dict.fromkeys(self.lacks(mask), count))
        return dict(lacking)

    def lacks(self, mask: int) -> list[str]:
        return self._table.schema.names((self.need or 0) & ~mask) or [f"tag {self._tag}"]

    def stats(self, now: float) -> dict[str, Any]:
        oldest = next(iter(self.incomplete), None)
        groups = None if self.lineup is None else self.lineup.groups
        return {
            **self.ledger.stats(),
            "incomplete": len(self.incomplete),
            "ready": len(self.ready),
            "leased": self.leased,
            "incomplete_groups": len(groups.forming) if groups else 0,
            "lacking": self.lacking(),
            "oldest_incomplete": oldest
            and {"key": oldest.key, "age_s": now - oldest.born, "lacks": self.lacks(oldest.mask)},
        }

    def _position(self, sample: Sample) -> int:
        return sample.ready_seq(self.need or 0) if sample.grown else sample.seq

    def _is_ready(self, sample: Sample) -> bool:
        tagged = self._tag is None or (sample.tags is not None and sample.tags.get(self._tag) is not None)
        return tagged and not (self.need or 0) & ~sample.mask and sample.failure is None

    def _file(self, samples: list[Sample]) -> None:
        need = self.need or 0
        ready = [sample for sample in samples if sample.mask & need == need and sample.failure is None]
        if (tag := self._tag) is not None:  # this is `_is_ready`, with no call for each
            ready = [sample for sample in ready if sample.tags and sample.tags.get(tag) is not None]
        self.ready.add(ready)
        if len(ready) < len(samples):
            waiting = [sample for sample in samples if not self._is_ready(sample)]
            self.incomplete.update(dict.fromkeys(waiting))
            self._masks.update(sample.mask for sample in waiting)
            if self.lineup is not None:
                self.lineup.see(waiting)

    def _unfile(self, samples: Sequence[Sample]) -> list[Sample]:
        """Returns those that were neither leased nor incomplete."""
        queued = []
        for sample in samples:
            if sample.leased & self._bit:
                self._unlease([sample])
            elif sample in self.incomplete:
                del self.incomplete[sample]
                self._masks[sample.mask] -= 1
            else:
                queued.append(sample)
        return queued

    def _report_loss(self, keys: list[str], why: str) -> None:
        losses, joins = self.ledger.losses, self.unoffered and self.unoffered[-1].why == why
        id = self.unoffered[-1].id if joins else self.ledger.last_loss + 1
        self.ledger.set_loss(id, why, keys)
        if not joins:
            self.unoffered.append(losses[id])
