"""Shares a batch among ranks, so that they have about the same number of tokens."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from operator import itemgetter
from typing import TypeVar

T = TypeVar("T")
_GOOD_ENOUGH = 0.002  # of the heaviest rank's load
_PARTNERS_TRIED = 8
_weight = itemgetter(0)


def spread(weighed: Sequence[tuple[int, T]], ranks: int) -> list[list[tuple[int, T]]]:
    """In rounds, the heaviest to the lightest rank, so the counts differ by one at most."""
    shares: list[list[tuple[int, T]]] = [[] for _ in range(ranks)]
    loads, ordered = [0] * ranks, sorted(weighed, key=_weight, reverse=True)
    for first in range(0, len(ordered), ranks):
        for rank, entry in zip(
            sorted(range(ranks), key=loads.__getitem__), ordered[first : first + ranks], strict=False
        ):
            shares[rank].append(entry)
            loads[rank] += entry[0]
    return shares


def even_out(shares: list[list[tuple[int, T]]], good_enough: float = _GOOD_ENOUGH) -> None:
    """Swap items between ranks. No count changes, and no rank ends heavier than the heavier of a pair was."""
    loads = [sum(map(_weight, share)) for share in shares]
    for _ in range(8 * len(shares)):
        order = sorted(range(len(shares)), key=loads.__getitem__)
        light, heavy = order[0], order[-1]
        if loads[heavy] - loads[light] <= good_enough * loads[heavy]:
            return
        pairs = [(heavy, other) for other in order[:-1][:_PARTNERS_TRIED]]
        pairs += [(other, light) for other in order[-2:0:-1][:_PARTNERS_TRIED]]
        for giver, taker in pairs:
            if moved := _swap(shares[giver], shares[taker], loads[giver] - loads[taker]):
                loads[giver] -= moved
                loads[taker] += moved
                break
        else:
            return


def _swap(heavy: list[tuple[int, T]], light: list[tuple[int, T]], gap: int) -> int:
    """Make the one swap that leaves the least gap, if any narrows it. Returns the weight that it moved."""
    light.sort(key=_weight)
    weights, least, best = list(map(_weight, light)), gap, None
    for i, (weight, _) in enumerate(heavy):
        near = bisect_left(weights, weight - gap / 2)
        for j in range(max(near - 1, 0), min(near + 1, len(weights))):
            if (left := abs(gap - 2 * (weight - weights[j]))) < least:
                least, best = left, (i, j)
    if best is None:
        return 0
    i, j = best
    heavy[i], light[j] = light[j], heavy[i]
    return light[j][0] - heavy[i][0]
