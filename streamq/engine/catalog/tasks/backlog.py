"""Where each sample that a task still holds stands: incomplete, ready or leased."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Container, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

from streamq.engine.catalog.batching.fifo import ReadyQueue
from streamq.engine.catalog.batching.ready import ReadyItems, ReadySet
from streamq.engine.catalog.batching.selector import GuardedSelector
from streamq.engine.catalog.ledger import Ledger, Loss
from streamq.engine.catalog.samples.sample import Sample
from streamq.engine.catalog.samples.table import Table, Written
from streamq.engine.catalog.unit import Unit
from streamq.engine.slices import Work, each, empty, gather, ordered, slices
from streamq.protocol.messages import ConsumeOptions

_LOOKAHEAD_SAMPLES = 20_000


class Backlog:
    """It is updated with each change, so that forming a batch never scans the stream."""

    def __init__(self, ledger: Ledger, table: Table) -> None:
        self.ledger = ledger
        self.table = table
        self._bit = ledger.bit
        self.need: int | None = None  # the fields that make a sample ready; unknown before the first consumer
        self._tag: str | None = None  # and the tag
        self.ready: ReadySet = ReadyQueue(table, ledger, self._position)
        self.incomplete: dict[Sample, None] = {}
        self._masks: Counter[int] = Counter()  # how many incomplete samples have each set of fields
        self.leased = 0
        self.unoffered: list[Loss] = []  # the ledger's losses that are not yet on their way to a consumer
        self.warned_at = float("-inf")  # when a consumer last got a `Timeout` about incomplete samples

    def need_of(self, options: ConsumeOptions) -> int:
        return self.table.schema.mask_of([*options.fields, *filter(None, [options.length_field])])

    def bind(self, need: int, options: ConsumeOptions, selector: GuardedSelector | None) -> Work[None]:
        """Set what the task reads, and how. This is the one scan of the backlog."""
        self.need, self._tag, bit = need, options.group_by, self._bit
        self.ledger.set_fields(sorted(self.table.schema.names(need)))
        old_ready, old_incomplete, self.incomplete, self._masks = self.ready, self.incomplete, {}, Counter()
        if selector is None:
            self.ready = ReadyQueue(self.table, self.ledger, self._position)
        else:
            self.ready = ReadyItems(options, need, self.table, self.ledger, selector)
        yield from old_ready.clear()
        yield from empty(old_incomplete)
        for share in chain.from_iterable(self.ledger.steps.values()) if self.leased else ():
            self.ready.adopt([sample for sample in share if sample.leased & bit])
        held = yield from ordered(self.table.samples.values(), self._position, lambda s: not (s.done | s.leased) & bit)
        unusable = yield from self._file_afresh(held)
        yield from each(unusable, lambda some: self.drop([s for s in some if s.failure is not None], "failed"))
        for sample in unusable:
            if sample in self.ledger.doomed:
                self.dismiss([sample], self.ledger.doomed[sample])
            yield 1
        self.enforce()
        self.table.authors.some_gone += 1

    def _file_afresh(self, held: Iterable[Sample]) -> Work[list[Sample]]:
        """Samples that were dropped before their groups were known take their places once more, and break them.

        Returns those that have failed, or are doomed.
        """
        groups, now, unseen, unusable = self.ready.groups, self.table.now, [], []
        for drop in self.ledger.unseen:
            ghosts = [Sample("", now, 0, 0, (), tags, done=self._bit, failure=drop.detail) for tags in drop.tags]
            unseen.append((ghosts, drop.reason))
            groups.expect(ghosts)
            yield len(ghosts)
        for some in slices(held):
            self._file(some)
            unusable += [sample for sample in some if sample.failure is not None or sample in self.ledger.doomed]
            self.enforce()
            yield len(some)
        for ghosts, reason in unseen:
            if reason != "failed":
                groups.dismiss(ghosts, reason)
            groups.discard(ghosts, reason)
            self.enforce()
            yield len(ghosts)
        if unseen:
            self.ledger.note_unseen([])
        return unusable

    def enforcing(self, work: Work[None]) -> Work[None]:
        """Run the ready set's work, and after each slice record the samples that it has given up."""
        for spent in work:
            self.enforce()
            yield spent

    def clear(self) -> Work[None]:
        """Let go of everything, in slices, as its stream is gone."""
        yield from self.ready.clear()
        yield from empty(self.incomplete, self.ledger.attempts, self.ledger.uses, self.ledger.gaps)

    def written(self, written: Written) -> None:
        created = written.created
        self.ledger.admitted += len(created)
        if self.need is None:
            return
        completed, unready, others = [], [], []
        for sample, before in written.updated:
            if sample in self.incomplete:
                self._masks[before] -= 1
                if self._is_ready(sample):
                    del self.incomplete[sample]
                    completed.append(sample)
                else:
                    self._masks[sample.mask] += 1
                    unready.append(sample)
            elif not sample.done & self._bit:
                others.append(sample)
        self._file(sorted(created + completed, key=self._position) if created and completed else created or completed)
        if written.updated:
            self.ready.groups.expect(unready)
            self.ready.refresh(others)
        self.enforce()

    def pick(self, options: ConsumeOptions, flush: bool, nodes: Sequence[int | None]) -> list[list[Sample]]:
        """Lease a batch, as a share for the rank on each of `nodes`; or nothing."""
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
        self._drop_doomed(samples)
        spent, again = self.ready.spend(self._unlease(samples))
        self.ledger.conclude(spent, None)
        if again:
            self.drop([sample for sample in again if sample.failure is not None], "failed")
        self.enforce()

    def reject(self, samples: Sequence[Sample], reason: str = "rejected") -> None:
        self.ready.reject([sample for sample in samples if sample.leased & self._bit], reason)
        self.enforce()

    def dismiss(self, samples: Sequence[Sample], reason: str) -> None:
        """Drop samples with their groups, and raise no loss. Those on a lease stay for its holder, until it ends."""
        self.ledger.doom([sample for sample in samples if sample.leased & self._bit], reason)
        samples = [sample for sample in samples if not (sample.leased | sample.done) & self._bit]
        self.ready.dismiss(samples, reason)
        self.enforce()
        self.drop(samples, reason)

    def abandon(self, samples: Sequence[Sample], reason: str) -> None:
        """As `dismiss`, but a task that takes partial groups gets the rest of theirs."""
        if samples:
            (self.drop if self.ready.options.group_policy == "partial" else self.dismiss)(samples, reason)

    def is_spoiled(self, samples: Sequence[Sample]) -> bool:
        """Whether a batch that nobody has taken should be formed again."""
        doomed = self.ledger.doomed
        return self.ready.is_stale(samples) or bool(doomed and not doomed.keys().isdisjoint(samples))

    def _drop_doomed(self, samples: Sequence[Sample]) -> None:
        if not (doomed := self.ledger.doomed):
            return
        by_reason: dict[str, list[Sample]] = {}
        for sample in samples:
            if sample in doomed:
                by_reason.setdefault(doomed[sample], []).append(sample)
        for reason, some in by_reason.items():
            self.reject(some, reason)

    def charge(self, samples: Sequence[Sample], attempts_max: int) -> None:
        """Count an attempt against leased samples, and drop those that have none left."""
        samples = [sample for sample in samples if sample.leased & self._bit and sample not in self.ledger.doomed]
        self.ledger.count_attempt(samples)
        spent = [sample for sample in samples if self.ledger.attempts[sample] >= attempts_max]
        self.lose(
            spent, "max_attempts", f"they were delivered max_attempts={attempts_max} times and never acknowledged"
        )

    def give_back(self, samples: Sequence[Sample]) -> None:
        self._drop_doomed(samples)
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
        if samples := [sample for sample in samples if not sample.done & self._bit]:
            self.ready.discard(samples, [] if self.need is None else self._unfile(samples), reason)
            if self.need is None and reason != "deleted":
                self.ledger.note_unseen(self.ledger.describe(samples, reason))
            self.ledger.conclude(samples, reason)
        self.enforce()

    def enforce(self) -> None:
        """Record as dropped, or as lost, the samples that the ready set has given up."""
        for samples, reason, group, why_lost in self.ready.verdicts:
            samples = [sample for sample in samples if not sample.done & self._bit]
            self._unfile(samples)
            if why_lost is not None:
                self._report_loss([sample.key for sample in samples], why_lost)
            self.ledger.conclude(samples, reason, group)
        self.ready.verdicts.clear()

    def _unlease(self, samples: Sequence[Sample]) -> list[Sample]:
        """Samples that were dropped while they were out, as by a delete, have left their lease already."""
        bit = self._bit
        out = [sample for sample in samples if sample.leased & bit]
        for sample in out:
            sample.leased ^= bit
        self.leased -= len(out)
        return out

    def upcoming(self) -> Iterator[tuple[Unit, int, int]]:
        """What the task will read, the soonest first: a unit, a row and a count. Some rows come more than once."""
        need, last, first, end = self.need or 0, None, 0, 0
        for sample in islice(self.ready.upcoming(), _LOOKAHEAD_SAMPLES):
            for unit, row in (sample.parts,) if len(sample.parts) == 2 and not sample.chunked else sample.rows():
                if unit is last and row == end and not sample.blobs:  # or the run would come after all its blobs
                    end += 1
                elif unit.mask & need:
                    if last is not None:
                        yield last, first, end - first
                    last, first, end = unit, row, row + 1
            for name, blobs in sample.blobs.items() if sample.blobs else ():
                yield from ((blob, 0, 1) for blob in blobs if self.table.schema.bits[name] & need)
        if last is not None:
            yield last, first, end - first

    @property
    def unfinished(self) -> int:
        return len(self.incomplete) + self.ready.groups.ready

    def awaited(self) -> Iterator[Sample]:
        """Those that lack a field, or the rest of their group."""
        return chain(self.incomplete, chain.from_iterable(group.ready for group in self.ready.groups.forming.values()))

    def awaits(self, sample: Sample) -> bool:
        return sample in self.incomplete or sample in self.ready.groups

    def could_take(self, sample: Sample) -> bool:
        """Whether it has the task's fields. With no consumer yet, those that it last waited for, if any."""
        if self.need is None:
            return all(sample.mask & self.table.schema.bits.get(name, 0) for name in self.ledger.fields)
        return sample not in self.incomplete

    @property
    def expected(self) -> int:
        """The fields that it needs; or, with no consumer yet, those that it last did."""
        return self.table.schema.known(self.ledger.fields) if self.need is None else self.need

    def has_batched(self, sample: Sample, fields: int) -> bool:
        """Whether the sample has gone into a batch with any of these fields, or into a partial group for one."""
        ledger = self.ledger
        if not self.expected & fields or sample in self.incomplete:
            return False
        if (sample.done | sample.leased) & self._bit or sample in ledger.attempts or sample in ledger.uses:
            return True
        dealt = chain.from_iterable(ledger.steps.values())
        return any(sample in share for share in dealt) or not self.ready.can_retract(sample)

    def retract(self, sample: Sample, fields: int) -> None:
        """These fields are about to be unsealed. It has not been batched with them."""
        if (self.need or 0) & fields and sample not in self.incomplete and not sample.done & self._bit:
            self.ready.retract(sample)
            self.incomplete[sample] = None
            self._masks[sample.mask] += 1

    def may_have_read(self, sample: Sample, field: int) -> bool:
        if self.need is None:
            return bool((sample.done | sample.leased) & self._bit)
        return bool(self.need & field) and sample not in self.incomplete

    def gave_up_on(self, sample: Sample) -> bool:
        """Whether the task dropped it while it lacked a field, which its author or another task will not write."""
        lacked = sample.done & self._bit and (self.need or 0) & ~sample.mask
        return bool(lacked and (sample.is_orphan or sample.refused & ~self._bit))

    def completable(self, promised: int = 0, blocked: Container[Sample] = ()) -> int:
        """Samples that cannot be picked yet, but need no more than `promised` new keys, and none that is `blocked`."""
        groups = self.ready.groups
        untagged = len(self.incomplete) - (groups.members - groups.ready)
        if blocked:
            untagged -= sum(sample in blocked and sample not in groups for sample in self.incomplete)
        return untagged + groups.completable(untagged + promised, blocked)

    def held_up_by(self, samples: Collection[Sample]) -> int:
        """How many wait for these to be finished, themselves included and stragglers aside."""
        groups = self.ready.groups
        alone = sum(sample in self.incomplete and sample not in groups for sample in samples)
        return alone + sum(len(group.members) for group in groups.of(samples))

    def stragglers(self) -> int:
        """Samples that may be no more than the late members of groups that were given up."""
        return sum(len(group.members) for group in self.ready.groups.late())

    def shed_stragglers(self) -> bool:
        shed = self.ready.groups.shed()
        self.enforce()
        return shed

    @property
    def has_groups_to_close(self) -> bool:
        """If that would raise a loss, the whole groups go out first, so that a trainer that stops at it had them."""
        ready = self.ready
        return bool(ready.groups.forming) and not (ready.count and ready.options.group_policy == "raise")

    def drop_incomplete(self) -> Work[None]:
        yield from each((yield from gather(self.incomplete)), lambda some: self.drop(some, "incomplete"))

    def lacking(self) -> dict[str, int]:
        """For each field that is holding samples up, how many."""
        lacking: Counter[str] = Counter()
        self._masks = +self._masks
        for mask, count in self._masks.items():
            lacking.update(dict.fromkeys(self.lacks(mask), count))
        return dict(lacking)

    def shortfalls(self) -> list[str]:
        """`lacking`, in words that tell a field which was never written from one which is unsealed."""
        some = (sample for sample in islice(self.incomplete, _LOOKAHEAD_SAMPLES) if sample.chunked)
        unsealed = Counter(name for s in some for name in self.lacks(s.mask) if name in (s.chunked or ()))
        absent = Counter(self.lacking()) - unsealed
        return [f"{count} lack {name!r}" for name, count in absent.items()] + [
            f"{count} have {name!r} unsealed" for name, count in unsealed.items()
        ]

    def lacks(self, mask: int) -> list[str]:
        return self.table.schema.names((self.need or 0) & ~mask) or [f"tag {self._tag}"]

    def stats(self, now: float) -> dict[str, Any]:
        oldest = next(iter(self.incomplete), None)
        return {
            **self.ledger.stats(),
            "incomplete": len(self.incomplete),
            "ready": len(self.ready),
            "leased": self.leased,
            "incomplete_groups": len(self.ready.groups.forming),
            "lacking": self.lacking(),
            "oldest_incomplete": oldest
            and {"key": oldest.key, "age_s": now - oldest.born, "lacks": self.lacks(oldest.mask)},
        }

    def invariants(self, out: Iterable[Sample]) -> dict[str, bool]:
        """`out` are the samples that the delivery says it has leased."""
        ledger, bit, groups = self.ledger, self._bit, self.ready.groups
        held = Counter(sample for sample in self.table.samples.values() if not sample.done & bit)
        leased, ready = Counter(sample for sample in held if sample.leased & bit), list(self.ready)
        gathered = [sample for group in groups.forming.values() for sample in group.members]
        return {
            "admitted == acked + dropped + held": ledger.held == len(held),
            "only held samples have counts": held.keys() >= {*ledger.attempts, *ledger.uses, *ledger.doomed},
            "each held sample is in one place": self.need is None
            or held == Counter([*self.incomplete, *ready]) + leased,
            "the totals are right": (self.leased, len(self.ready)) == (len(leased), len(ready)),
            "the lacking fields are counted": self._masks == Counter(sample.mask for sample in self.incomplete),
            "leases agree with the samples' bits": leased == Counter(s for s in out if not s.done & bit),
            "groups gather unleased samples": len((held - leased).keys() & gathered) == len(gathered) == groups.members,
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
            self.ready.groups.expect(waiting)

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
        """The keys join a loss with the same cause that is not yet offered. Samples and their groups come by turns."""
        joined = next((loss for loss in self.unoffered[-2:] if loss.why == why), None)
        self.ledger.set_loss(id := joined.id if joined else self.ledger.last_loss + 1, why, keys)
        if joined is None:
            self.unoffered.append(self.ledger.losses[id])
