"""The work that follows a change, such as giving freed space to waiting writers. It is done once for many changes."""

from __future__ import annotations

import asyncio
from collections.abc import Callable


class Turn:
    """Whatever changes the catalog or frees space calls `changed`. The steps then run, in order, as the turn ends."""

    def __init__(self) -> None:
        self.steps: list[Callable[[], None]] = []
        self._loop = asyncio.get_running_loop()
        self._due = False

    def changed(self) -> None:
        if not self._due:
            self._due = True
            self._loop.call_soon(self.__exit__)

    def __enter__(self) -> None:
        """A reader of a socket ends the turn itself, so that its answers and the steps' leave in one write."""
        self._due = True

    def __exit__(self, *_: object) -> None:
        self._due = True
        try:
            for step in self.steps:
                step()
        finally:
            self._due = False
