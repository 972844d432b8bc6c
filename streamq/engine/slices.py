"""Long work, cut into slices so that no turn of the loop takes long.

`Work` is a generator. After each piece it yields how many samples, or things as cheap, it has dealt with. Whoever runs
it pauses it once those add up to `SLICE`: the catalog by its chores, a task by `turn.in_turns`.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from itertools import chain, islice
from typing import Any, TypeVar

SLICE = 512
T = TypeVar("T")
Work = Generator[int, None, T]


def is_long(count: int) -> bool:
    return count > SLICE


def slices(items: Iterable[T], weight: int = 1) -> Iterator[list[T]]:
    """Each item counts as `weight` samples."""
    rest, size = iter(items), max(SLICE // weight, 1)
    while some := list(islice(rest, size)):
        yield some


def each(items: Iterable[T], do: Callable[[list[T]], object], weight: int = 1) -> Work[None]:
    for some in slices(items, weight):
        do(some)
        yield len(some) * weight


def gather(items: Iterable[T], keep: Callable[[T], object] | None = None) -> Work[Iterator[T]]:
    """Those to `keep`, or all, apart from their container, which may then change."""
    kept: deque[list[T]] = deque()
    yield from each(items, lambda some: kept.append(some if keep is None else list(filter(keep, some))))
    return chain.from_iterable(kept.popleft() for _ in range(len(kept)))


def ordered(items: Iterable[T], place: Callable[[T], int], keep: Callable[[T], object] | None) -> Work[Iterator[T]]:
    """As `gather`, in the order of their places, which few of them share."""
    buckets: dict[int, list[T]] = {}
    for some in slices(items):
        for item in some if keep is None else filter(keep, some):
            buckets.setdefault(place(item) // SLICE, []).append(item)
        yield len(some)
    return chain.from_iterable(sorted(buckets.pop(number), key=place) for number in sorted(buckets))


def empty(*containers: Any) -> Work[None]:
    """Letting go of a large container would free all that it holds in one step."""
    for container in containers:
        pop = getattr(container, "popitem", container.pop)
        while count := min(len(container), 4 * SLICE):
            for _ in range(count):
                pop()
            yield count // 4


def at_once(work: Work[T]) -> T:
    """For work that is known to be short, or that holds up no loop."""
    try:
        while True:
            next(work)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]
