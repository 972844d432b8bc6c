"""Selectors choose which of a task's ready samples go out next. The protocol is provisional.

A package adds one through the entry-point group `streamq.selectors`. The entry point is called, in the engine's
process, with a seeded `random.Random` and the consumer's `selector_options` as keywords.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import attrgetter
from random import Random
from typing import Any, Protocol

__all__ = ["Fifo", "Item", "Priority", "Selector", "Uniform"]


class Item(Protocol):
    """What is chosen: one sample, or one whole group. It is hashable, and does not change while a selector has it."""

    order: int  # unique, and rises with readiness; an item that is given back keeps it
    tokens: int  # by `length_field`, or 0
    version: int | None  # the oldest
    uses: int  # how often it has been acknowledged

    @property
    def keys(self) -> Sequence[str]: ...

    @property
    def tags(self) -> Sequence[Mapping[str, Any]]: ...


class Selector(Protocol):
    """It only chooses, and must not block. With an `upcoming()` that yields its next picks, they are prefetched."""

    def add(self, item: Item) -> None: ...

    def discard(self, item: Item) -> None:
        """Forget an item that was added: it was picked, dropped, or is about to be added again with new tags."""

    def pick(self) -> Item:
        """Any item that it has, which it keeps until `discard`. It is not asked while it has none."""


class Fifo:
    """The order of readiness."""

    def __init__(self, random: Random | None = None, *, _rank: Callable[[Any], int] = attrgetter("order")) -> None:
        self._rank = _rank
        self._items: dict[int, Item] = {}
        self._heap: list[int] = []  # may still hold the discarded, and those added again twice

    def add(self, item: Item) -> None:
        self._items[rank := self._rank(item)] = item
        heapq.heappush(self._heap, rank)

    def discard(self, item: Item) -> None:
        del self._items[self._rank(item)]
        if len(self._heap) > 2 * len(self._items) + 1024:
            self._heap = sorted(self._items)

    def pick(self) -> Item:
        while self._heap[0] not in self._items:
            heapq.heappop(self._heap)
        return self._items[self._heap[0]]

    def upcoming(self) -> Iterator[Item]:
        heap = self._heap
        frontier = [(heap[0], 0)] if heap else []
        while frontier:
            rank, index = heapq.heappop(frontier)
            if rank in self._items:
                yield self._items[rank]
            for child in range(2 * index + 1, min(2 * index + 3, len(heap))):
                heapq.heappush(frontier, (heap[child], child))


class Uniform:
    """Each item is as likely as any other."""

    def __init__(self, random: Random) -> None:
        self._random = random
        self._items: list[Item] = []
        self._index: dict[Item, int] = {}

    def __len__(self) -> int:
        return len(self._items)

    def add(self, item: Item) -> None:
        self._index[item] = len(self._items)
        self._items.append(item)

    def discard(self, item: Item) -> None:
        index, last = self._index.pop(item), self._items.pop()
        if last is not item:
            self._items[index], self._index[last] = last, index

    def pick(self) -> Item:
        return self._random.choice(self._items)


class Priority:
    """In proportion to a tag, raised to `exponent`. A group has its members' mean, and a sample with no tag has 1.

    Weights are kept in buckets by their power of two, so a draw costs the same however many items wait.
    """

    _ZERO = -2000  # a bucket that is drawn from only when there is no other

    def __init__(self, random: Random, tag: str = "priority", exponent: float = 1.0) -> None:
        if not (isinstance(tag, str) and isinstance(exponent, int | float) and 0 <= exponent < math.inf):
            raise ValueError("tag must be a name, and exponent a number, 0 or more")
        self._random = random
        self._tag = tag
        self._exponent = exponent
        self._buckets: dict[int, Uniform] = {}
        self._weights: dict[Item, tuple[float, int]] = {}  # as a fraction from 0.5 to 1, and a power of two

    def add(self, item: Item) -> None:
        values = [tags.get(self._tag, 1) for tags in item.tags]
        for key, value in zip(item.keys, values, strict=True):
            if not (isinstance(value, int | float) and 0 <= value < math.inf):
                raise ValueError(f"tag {self._tag!r} of {key!r} is {value!r:.80}, not a finite number, 0 or more")
        weight = sum(value / len(values) for value in values) ** self._exponent
        self._weights[item] = _, power = math.frexp(weight) if weight else (1.0, self._ZERO)
        if power not in self._buckets:
            self._buckets[power] = Uniform(self._random)
        self._buckets[power].add(item)

    def discard(self, item: Item) -> None:
        _, power = self._weights.pop(item)
        self._buckets[power].discard(item)
        if not self._buckets[power]:
            del self._buckets[power]

    def pick(self) -> Item:
        top, buckets = max(self._buckets), list(self._buckets.values())
        bounds = [math.ldexp(len(bucket), power - top) for power, bucket in self._buckets.items()]
        while True:  # each turn succeeds at least half of the time
            item = self._random.choices(buckets, bounds)[0].pick()
            if self._random.random() < self._weights[item][0]:
                return item
