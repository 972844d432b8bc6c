"""The work that follows a change, such as giving freed space to waiting writers. It is done once for many changes."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import TypeVar

from streamq.engine.slices import Work, is_long

T = TypeVar("T")


async def in_turns(work: Work[T]) -> T:
    """Run it, and let the loop turn after each slice."""
    spent = 0
    try:
        while True:
            if is_long((spent := spent + next(work)) + 1):
                spent = 0
                await asyncio.sleep(0)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]


async def until(condition: Callable[[], object]) -> None:
    """For the end of the catalog's chores, which keep the loop turning meanwhile."""
    while not condition():
        await asyncio.sleep(0)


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
