"""Keeps the faults of a selector, which may be anybody's code, from the catalog."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from streamq.engine.catalog.batching.items import Item
from streamq.engine.catalog.batching.locality import Local
from streamq.protocol.messages import ConsumeOptions
from streamq.selectors import Selector

SelectorLoader = Callable[[ConsumeOptions, int], Selector]  # also given the task's progress, to seed it with


class GuardedSelector:
    """After a fault the selector is never called again. The samples stay, and the next consumer gets a new one."""

    def __init__(self, name: str, selector: Selector) -> None:
        self._name = name
        self._selector: Any = selector
        self.fault: str | None = None

    def serve(self, nodes: Sequence[int | None]) -> None:
        if isinstance(self._selector, Local):
            self._selector.serve(nodes)

    def add(self, item: Item) -> None:
        self._guarded(lambda: self._selector.add(item))

    def discard(self, item: Item) -> None:
        self._guarded(lambda: self._selector.discard(item))

    def pick(self, is_waiting: Callable[[Item], bool]) -> Item | None:
        item = self._guarded(lambda: self._selector.pick())
        if type(item) is Item and is_waiting(item):
            return item
        self.fault = self.fault or f"selector {self._name!r} picked {item!r:.80}, which is not an item that it has"
        return None

    def upcoming(self) -> Iterator[Item]:
        try:
            if self.fault is None and hasattr(self._selector, "upcoming"):
                yield from (item for item in self._selector.upcoming() if type(item) is Item)
        except (Exception, SystemExit) as error:  # noqa: BLE001 - as in `_guarded`
            self.fault = f"selector {self._name!r} failed: {error!r}"

    def _guarded(self, call: Callable[[], Any]) -> Any:
        try:
            return None if self.fault else call()
        except (Exception, SystemExit) as error:  # noqa: BLE001 - a plug-in's fault is reported to its consumers alone
            self.fault = f"selector {self._name!r} failed: {error!r}"
            return None
