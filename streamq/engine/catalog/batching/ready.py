"""A task's ready set: the samples that have all its fields, and wait to be picked for a batch.

With no batching option it is a plain queue (fifo.py). Otherwise it holds *items*, each one sample or one whole group,
and a selector says which goes next. An item is remembered while it is leased, so that it comes back in its place if it
is given back or has uses left. Totals are kept up to date as items come and go, so no batch scans the backlog.

A ready set drops nothing itself. What it gives up, as stale, evicted or part of a broken group, collects in `verdicts`
for the backlog to conclude.
"""

from __future__ import annotations

import heapq
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from operator import attrgetter
from typing import Any, cast

from streamq.engine.catalog.batching import balance
from streamq.engine.catalog.batching.groups import Groups, name_of
from streamq.engine.catalog.batching.items import Item, Verdict
from streamq.engine.catalog.batching.locality import localise
from streamq.engine.catalog.batching.selector import GuardedSelector
from streamq.engine.catalog.ledger import Ledger
from streamq.engine.catalog.samples.sample import Sample, total_length
from streamq.engine.catalog.samples.table import Table
from streamq.engine.slices import Work, each, empty, slices
from streamq.protocol.consume_options import bounds_staleness
from streamq.protocol.messages import ConsumeOptions
from streamq.selectors import Fifo
from streamq.units.format import Kind

_MEASURES_MAX = 256  # that the typical length is a running mean of


class ReadySet(ABC):
    """The defaults are for samples that stand alone, are used once and never go stale."""

    def __init__(self, options: ConsumeOptions, table: Table, ledger: Ledger) -> None:
        self.options = options
        self.verdicts: list[Verdict] = []
        self.groups = Groups(options, table, ledger, self.verdicts, self._admit, self.is_stale)

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __iter__(self) -> Iterator[Sample]: ...

    @abstractmethod
    def add(self, samples: Sequence[Sample]) -> None: ...

    @abstractmethod
    def pick(self, options: ConsumeOptions, flush: bool, nodes: Sequence[int | None]) -> list[list[Sample]]:
        """A share for the rank on each of `nodes`, or nothing. With `flush`, the batch need not be full."""

    @abstractmethod
    def restore(self, samples: Sequence[Sample]) -> None:
        """Put picked samples back in their places."""

    @abstractmethod
    def discard(self, samples: Sequence[Sample], ready: Sequence[Sample], reason: str) -> None:
        """The task has dropped `samples`. `ready` are those of them that were neither incomplete nor leased."""

    @abstractmethod
    def clear(self) -> Work[None]:
        """It is no longer used: let go of what it holds."""

    @abstractmethod
    def retract(self, sample: Sample) -> None:
        """A sample that waits to be picked is incomplete again."""

    def can_retract(self, sample: Sample) -> bool:
        return True

    @property
    def count(self) -> int:
        """How many places in a batch it can fill now."""
        return len(self)

    @property
    def fault(self) -> str | None:
        """Why no batch can be formed with these options."""
        return None

    def upcoming(self) -> Iterator[Sample]:
        """The next picks, as far as they are known."""
        return iter(self)

    def refresh(self, samples: Iterable[Sample]) -> None:  # noqa: B027
        """These were written to again, so their tags, lengths or versions may be new."""

    def adopt(self, samples: Sequence[Sample]) -> None:  # noqa: B027
        """Note a rank's share that was leased before this set was made."""

    def advance(self) -> Work[None]:
        """Give up what the stream's new version has made stale."""
        yield from ()

    def spend(self, samples: Sequence[Sample]) -> tuple[Sequence[Sample], Sequence[Sample]]:
        """They were acknowledged. Returns those with no use left, and those that are ready again."""
        return samples, ()

    def reject(self, samples: list[Sample], reason: str) -> None:
        """Give up leased samples, with their groups."""
        self.verdicts.append(Verdict(samples, reason))

    def dismiss(self, samples: Sequence[Sample], reason: str) -> None:  # noqa: B027
        """Give up the groups of samples that are not leased, and raise no loss."""

    def mates(self, samples: Sequence[Sample]) -> list[Sample]:
        """The members of their groups."""
        return []

    def batch_samples(self, options: ConsumeOptions) -> int | None:
        """How many must be ready for a batch. With `max_tokens` it is an estimate, once there is a length to go by."""
        return options.batch_size

    def broken(self, samples: Sequence[Sample]) -> list[Sample]:
        """Those of these leased samples whose groups have lost a member."""
        return []

    def places(self, samples: Sequence[Sample]) -> int:
        """How much of a batch these leased samples would fill."""
        return len(samples)

    def is_stale(self, samples: Iterable[Sample]) -> bool:
        return False

    def explain(self, options: ConsumeOptions) -> list[str]:
        return [f"{self.count} of the {options.batch_size} samples of a batch are ready"]

    def _admit(self, samples: Sequence[Sample], group: Any) -> None:
        self.add(samples)


class ReadyItems(ReadySet):
    def __init__(
        self, options: ConsumeOptions, need: int, table: Table, ledger: Ledger, selector: GuardedSelector
    ) -> None:
        super().__init__(options, table, ledger)
        self._samples = self._tokens = self._items = 0  # that wait to be picked
        self._typical_tokens = 0.0  # of an item, lately
        self._measures = 0
        self._width = options.group_size or 1
        self._table = table
        self._ledger = ledger
        self._selector = selector
        self._item_of: dict[Sample, Item] = {}
        self._orders = count()
        self._by_version: dict[int, dict[Item, None]] | None = {} if bounds_staleness(options) else None
        self._by_age = None if options.capacity is None else Fifo(_rank=attrgetter("age"))
        # With no length_field, ranks are balanced by the lengths of all the fields that they read.
        balanced = table.schema.names(need) if (options.world_size or 1) > 1 else []
        names = balanced if options.length_field is None else [options.length_field]
        self._measured = [(name, table.schema.bits[name]) for name in names]

    def __len__(self) -> int:
        return self._samples + self.groups.ready

    def __iter__(self) -> Iterator[Sample]:
        yield from (sample for sample, item in self._item_of.items() if item.waiting)
        yield from (sample for group in self.groups.forming.values() for sample in group.ready)

    def upcoming(self) -> Iterator[Sample]:
        return (sample for item in self._selector.upcoming() for sample in item.samples)

    @property
    def count(self) -> int:
        """A partial group counts as a whole one, so that no batch waits for members that will not come."""
        return self._items * self._width

    @property
    def fault(self) -> str | None:
        column = self._table.schema.columns.get(self.options.length_field or "")
        if column is not None and column.kind != Kind.NONE and not column.has_lengths:
            return f"length_field={column.name!r} holds {column.describe()}: name a field of tensors or NumPy arrays"
        return self._selector.fault

    @property
    def _version_min(self) -> float:
        staleness = self.options.max_staleness
        return -math.inf if self._by_version is None or staleness is None else self._table.version - staleness

    def refresh(self, samples: Iterable[Sample]) -> None:
        for sample in samples:
            if (item := self._item_of.get(sample)) is not None and item.waiting:
                self._withdraw(item)
                self._enter(item)

    def add(self, samples: Sequence[Sample]) -> None:
        if self.groups.in_use:
            self.groups.add(samples)
            return
        for sample in samples:
            self._admit((sample,), None)

    def adopt(self, samples: Sequence[Sample]) -> None:
        items: dict[object, tuple[Any, list[Sample]]] = {}
        for sample in samples:
            value = (sample.tags or {}).get(self.groups.tag) if self.groups.in_use else None
            items.setdefault(sample if value is None else name_of(value), (value, []))[1].append(sample)
        for value, members in items.values():
            for first in range(0, len(members), self._width):  # a share may have several groups of one name
                item = self._new_item(members[first : first + self._width], value)
                if len(item.samples) < self._width and self.options.group_policy != "partial":
                    item.short = "lost"
            if self.groups.in_use:
                self.groups.claim(value)

    def restore(self, samples: Sequence[Sample]) -> None:
        for item in self._items_of(samples):
            if item.short is None:
                self._enter(item)
            else:
                self._mend(item)

    def discard(self, samples: Sequence[Sample], ready: Sequence[Sample], reason: str) -> None:
        if self.groups.in_use:
            self.groups.discard(samples, reason)
        gone = set(samples)
        for item in self._items_of(samples):
            if waiting := item.waiting:
                self._withdraw(item)
            for sample in gone.intersection(item.samples):
                del self._item_of[sample]
            item.samples = tuple(sample for sample in item.samples if sample not in gone)
            item.short = reason if item.short in (None, "deleted") else item.short
            if waiting or not item.samples:
                self._mend(item)

    def can_retract(self, sample: Sample) -> bool:
        return sample not in self._item_of or len(self._item_of[sample].samples) == self._width

    def retract(self, sample: Sample) -> None:
        if (item := self._item_of.get(sample)) is not None:
            self._withdraw(item)
            self._forget(item)
        if self.groups.in_use:
            self.groups.retract(sample, () if item is None else item.samples)

    def spend(self, samples: Sequence[Sample]) -> tuple[Sequence[Sample], Sequence[Sample]]:
        spent: list[Sample] = []
        again = []
        for item in self._items_of(samples):
            item.uses += 1
            if item.uses < self.options.max_uses and item.short is None:
                again.append(item)
            else:
                spent += item.samples
                self._forget(item)
                if item.short is None and len(item.samples) < self._width:
                    self.verdicts.append(Verdict([], None, item.group))
        self._ledger.count_use(reused := [sample for item in again for sample in item.samples])
        for item in again:
            item.order = next(self._orders)
            self._enter(item)
        return spent, reused

    def reject(self, samples: list[Sample], reason: str) -> None:
        for item in self._items_of(samples):
            self._forget(item)
            self.verdicts.append(Verdict(list(item.samples), reason, item.group))

    def dismiss(self, samples: Sequence[Sample], reason: str) -> None:
        if self.groups.in_use:
            self._give_up(self._items_of(samples), reason)
            self.groups.dismiss(samples, reason)

    def mates(self, samples: Sequence[Sample]) -> list[Sample]:
        gathering = [sample for group in self.groups.of(samples) for sample in group.members]
        return gathering + [sample for item in self._items_of(samples) for sample in item.samples]

    def batch_samples(self, options: ConsumeOptions) -> int | None:
        if options.max_tokens is None or not self._typical_tokens:
            return options.batch_size
        items = max(math.ceil(options.max_tokens / self._typical_tokens), options.world_size or 1)
        return min(items * self._width, options.batch_size or items * self._width)

    def broken(self, samples: Sequence[Sample]) -> list[Sample]:
        return [sample for item in self._items_of(samples) if item.short for sample in item.samples]

    def places(self, samples: Sequence[Sample]) -> int:
        return len(self._items_of(samples)) * self._width

    def is_stale(self, samples: Iterable[Sample]) -> bool:
        least = self._version_min
        return least > -math.inf and any(s.version is not None and s.version < least for s in samples)

    def advance(self) -> Work[None]:
        by_version = self._by_version or {}
        for version in [version for version in by_version if version < self._version_min]:
            items = by_version.pop(version)
            yield from each(items, lambda some: self._give_up(some, "stale"), self._width)
            yield from empty(items)

    def clear(self) -> Work[None]:
        for some in slices(self._item_of.values()):
            for item in some:
                if item.waiting:
                    self._withdraw(item)
            yield len(some)
        yield from empty(self._item_of)
        yield from self.groups.clear()

    def pick(self, options: ConsumeOptions, flush: bool, nodes: Sequence[int | None]) -> list[list[Sample]]:
        ranks, most, budget = options.world_size or 1, options.batch_size or math.inf, options.max_tokens
        full = self.count >= most or (budget is not None and self._tokens >= budget and self._items >= ranks)
        if not (full or (flush and self.count)) or self.fault:
            return []
        self._selector.serve(nodes)
        shares = self._fill(most, budget, ranks)
        picked = [item for share in shares for _, item in share]
        if self.fault:
            for item in picked:
                self._enter(item)
            return []
        if options.drop_last and not full:
            self._give_up(picked, "drop_last")
            return []
        if ranks > 1:
            shares = shares if budget else balance.spread(shares[0], ranks)
            balance.even_out(shares)
            if len(set(nodes) - {None}) > 1:
                shares = localise(shares, nodes, budget // ranks if budget else math.inf)
            shares = [sorted(share, key=lambda entry: entry[1].order) for share in shares]
        return [[sample for _, item in share for sample in item.samples] for share in shares]

    def explain(self, options: ConsumeOptions) -> list[str]:
        whole = " in whole groups" * self.groups.in_use
        facts = []
        if options.batch_size is not None:
            facts.append(f"{self.count} of the {options.batch_size} samples of a batch are ready{whole}")
        if options.max_tokens is not None:
            facts.append(
                f"{self._samples} samples with {self._tokens} of max_tokens={options.max_tokens} are ready{whole}"
            )
        facts += self.groups.explain()
        if stale := self._ledger.dropped["stale"]:
            table = self._table
            facts.append(
                f"{stale} were dropped as stale: the stream is at version {table.version}, so max_staleness="
                f"{options.max_staleness} needs version {self._version_min} or later, and the newest put has version "
                f"{table.newest_version}"
            )
        return facts

    def _fill(self, most: float, budget: int | None, ranks: int) -> list[list[tuple[int, Item]]]:
        """With a budget, each item goes to the lightest rank, until one does not fit. Without, there is one share."""
        shares: list[list[tuple[int, Item]]] = [[] for _ in range(ranks if budget else 1)]
        loads = [(0, 0, rank) for rank in range(len(shares))]
        while most and self._items and (item := self._selector.pick(self._is_waiting)) is not None:
            tokens, items, rank = loads[0]
            if budget and items and tokens + item.tokens > budget // ranks:
                break
            self._withdraw(item)
            most -= self._width
            shares[rank].append((item.tokens, item))
            heapq.heapreplace(loads, (tokens + item.tokens, items + 1, rank))
        return shares

    def _is_waiting(self, item: Item) -> bool:
        return item.waiting and self._item_of.get(item.samples[0]) is item

    def _items_of(self, samples: Iterable[Sample]) -> list[Item]:
        return [item for item in dict.fromkeys(map(self._item_of.get, samples)) if item is not None]

    def _new_item(self, samples: Sequence[Sample], group: Any) -> Item:
        order = next(self._orders)
        item = Item(tuple(samples), group, order, order, self._ledger.uses.get(samples[0], 0))
        for sample in samples:
            self._item_of[sample] = item
        return item

    def _admit(self, samples: Sequence[Sample], group: Any) -> None:
        self._enter(item := self._new_item(samples, group))
        if item.waiting and self.options.length_field is not None:
            self._measures = min(self._measures + 1, _MEASURES_MAX)
            self._typical_tokens += (max(item.tokens, 1) - self._typical_tokens) / self._measures

    def _enter(self, item: Item) -> None:
        samples = item.samples
        item.version = min([s.version for s in samples if s.version is not None], default=None)
        if item.version is not None and self._by_version is not None:
            if item.version < self._version_min:
                self._give_up([item], "stale")
                return
            self._by_version.setdefault(item.version, {})[item] = None
        item.tokens = sum([total_length(samples, name, bit) for name, bit in self._measured])
        self._tally(item, 1)
        self._selector.add(item)
        if self._by_age is not None:
            self._by_age.add(item)
            while self.count > (self.options.capacity or 0):
                self._give_up([cast(Item, self._by_age.pick())], "evicted")

    def _withdraw(self, item: Item) -> None:
        self._tally(item, -1)
        self._selector.discard(item)
        if self._by_age is not None:
            self._by_age.discard(item)
        if self._by_version and item.version in self._by_version:
            del self._by_version[item.version][item]
            if not self._by_version[item.version]:
                del self._by_version[item.version]

    def _tally(self, item: Item, sign: int) -> None:
        item.waiting = sign > 0
        self._samples += sign * len(item.samples)
        self._tokens += sign * item.tokens
        self._items += sign

    def _give_up(self, items: Sequence[Item], reason: str) -> None:
        """An item that has been used before counts as acknowledged, not as dropped."""
        singles: list[Sample] = []
        for item in items:
            if item.waiting:
                self._withdraw(item)
            self._forget(item)
            if item.uses:
                self.verdicts.append(Verdict(list(item.samples), None))
            elif self.groups.in_use:
                self.verdicts.append(Verdict(list(item.samples), reason, item.group))
            else:
                singles += item.samples
        if singles:
            self.verdicts.append(Verdict(singles, reason))

    def _forget(self, item: Item) -> None:
        for sample in item.samples:
            del self._item_of[sample]
        if len(item.samples) < self._width:
            self.groups.retire(item.group)

    def _mend(self, item: Item) -> None:
        for sample in item.samples:
            del self._item_of[sample]
        if self.groups.in_use and item.short is not None:
            self.groups.mend(item.group, item.samples, item.short)
