"""Gives consumers the samples that are on their own nodes, where the order of delivery leaves a choice."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import cycle
from operator import itemgetter
from random import Random
from typing import cast

from streamq.engine.catalog.batching import balance
from streamq.engine.catalog.batching.items import Item
from streamq.protocol.cluster import CATALOG_NODE
from streamq.selectors import Fifo

_SPREAD_MAX = 0.01  # of the ranks' loads, that locality may cost

Shares = list[list[tuple[int, Item]]]


def node_of(item: Item) -> int:
    """Where the largest part of its first sample is."""
    units = [unit for unit, _ in item.samples[0].rows()]
    unit = max(units, key=lambda unit: unit.nbytes // unit.rows, default=None)
    return unit.nodes[0] if unit is not None and unit.nodes else CATALOG_NODE


class Local:
    """The oldest item on the consumer's node, if it is within `window` items of the oldest of all; else that one."""

    def __init__(self, random: Random, window: int = 4096) -> None:
        if type(window) is not int or window < 0:
            raise ValueError("window must be a whole number, 0 or more")
        self._window = window
        self._all = Fifo()
        self._by_node: dict[int, tuple[Fifo, set[Item]]] = {}
        self._node_of: dict[Item, int] = {}
        self._turns: Iterator[int | None] = cycle([None])

    def serve(self, nodes: Sequence[int | None]) -> None:
        """The next picks are for these ranks' nodes, in turn."""
        self._turns = cycle(nodes)

    def add(self, item: Item) -> None:
        self._node_of[item] = node = node_of(item)
        if node not in self._by_node:
            self._by_node[node] = Fifo(), set()
        for holder in (self._all, *self._by_node[node]):
            holder.add(item)

    def discard(self, item: Item) -> None:
        node = self._node_of.pop(item)
        for holder in (self._all, *self._by_node[node]):
            holder.discard(item)
        if not self._by_node[node][1]:
            del self._by_node[node]

    def pick(self) -> Item:
        oldest, node = self._all.pick(), next(self._turns)
        near = self._by_node[node][0].pick() if node is not None and node in self._by_node else oldest
        return cast(Item, near if near.order - oldest.order <= self._window else oldest)

    def upcoming(self) -> Iterator[Item]:
        return cast(Iterator[Item], self._all.upcoming())


def localise(shares: Shares, nodes: Sequence[int | None], load_max: float) -> Shares:
    """The same batch, with each rank's share from its own node as far as counts and balance allow."""
    entries = sorted((entry for share in shares for entry in share), key=itemgetter(0), reverse=True)
    local: Shares = [[] for _ in nodes]
    loads, strays, ranks_at = [0] * len(nodes), [], dict[int | None, list[int]]()
    for rank, node in enumerate(nodes):
        ranks_at.setdefault(node, []).append(rank)
    for entry in entries:
        ranks = [rank for rank in ranks_at.get(node_of(entry[1]), ()) if len(local[rank]) < len(entries) // len(nodes)]
        if ranks:
            local[rank := min(ranks, key=loads.__getitem__)].append(entry)
            loads[rank] += entry[0]
        else:
            strays.append(entry)
    for entry in strays:
        local[rank := min(range(len(nodes)), key=lambda rank: (len(local[rank]), loads[rank]))].append(entry)
        loads[rank] += entry[0]
    balance.even_out(local, _SPREAD_MAX)
    (least, most), (plain_least, plain_most) = _extremes(local), _extremes(shares)
    return local if most <= load_max and most - least <= max(plain_most - plain_least, _SPREAD_MAX * most) else shares


def _extremes(shares: Shares) -> tuple[int, int]:
    loads = [sum(weight for weight, _ in share) for share in shares]
    return min(loads), max(loads)
