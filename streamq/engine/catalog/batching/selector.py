"""Finds a selector by name, and keeps its faults from the catalog."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from importlib.metadata import entry_points
from random import Random
from typing import Any

from streamq import selectors
from streamq.engine.catalog.batching.items import Item
from streamq.engine.catalog.batching.locality import Local
from streamq.errors import UsageError
from streamq.protocol.messages import ConsumeOptions

_BUILT_IN = {"fifo": selectors.Fifo, "uniform": selectors.Uniform, "priority": selectors.Priority, "local": Local}


class GuardedSelector:
    """After a fault it does nothing more. The samples stay with the task, for a consumer that starts afresh."""

    def __init__(self, options: ConsumeOptions, progress: int) -> None:
        """`progress` goes into the seed, so that a restored task does not repeat its first draws."""
        self._name = name = options.selector
        self.fault: str | None = None
        plugins = {} if name in _BUILT_IN else {point.name: point for point in entry_points(group="streamq.selectors")}
        if name not in _BUILT_IN and name not in plugins:
            raise UsageError(
                f"there is no selector {name!r}, only {[*_BUILT_IN, *plugins]}: install it where the engine runs, "
                "under the entry-point group 'streamq.selectors'"
            )
        random = Random(None if options.seed is None else f"{options.seed}:{progress}")
        try:
            factory = _BUILT_IN.get(name) or plugins[name].load()
            self._selector: Any = factory(random, **options.selector_options)
        except (Exception, SystemExit) as error:
            raise UsageError(f"cannot make selector {name!r}: {error!r}") from error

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
