"""Counted references. Whoever takes a pin gets a handle, and releases it by `with`, or once by `release`."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

T = TypeVar("T")


class Pins(Generic[T]):
    def __init__(self, on_unpinned: Callable[[T], None]) -> None:
        """`on_unpinned` is called with each item whose last pin has gone."""
        self.counts: dict[T, int] = {}
        self.on_unpinned = on_unpinned

    def __contains__(self, item: T) -> bool:
        return item in self.counts

    def take(self, items: Iterable[T]) -> Pin[T]:
        counts, taken = self.counts, dict.fromkeys(items)
        for item in taken:
            counts[item] = counts.get(item, 0) + 1
        return Pin(self, taken)


class Pin(Generic[T]):
    __slots__ = ("_pins", "items")

    def __init__(self, pins: Pins[T], items: dict[T, None]) -> None:
        self._pins = pins
        self.items = items

    def __enter__(self) -> Pin[T]:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def release(self, some: Iterable[T] | None = None) -> None:
        """Let go of `some` of the items, or of all that are left. Letting go twice does nothing."""
        items, counts, on_unpinned = self.items, self._pins.counts, self._pins.on_unpinned
        for item in list(items) if some is None else [item for item in some if item in items]:
            del items[item]
            if left := counts.pop(item) - 1:
                counts[item] = left
            else:
                on_unpinned(item)
