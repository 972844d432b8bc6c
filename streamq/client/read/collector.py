"""Keeps the garbage collector out of work that makes many objects and no cycles."""

from __future__ import annotations

import gc
import os

_pauses: set[CollectorPaused] = set()


class CollectorPaused:
    """In a process that has imported a trainer, 100,000 new objects set off full collections of half a second each."""

    def __enter__(self) -> None:
        if gc.isenabled():  # whoever turns it off turns it on again, so threads need no lock
            _pauses.add(self)
            gc.disable()

    def __exit__(self, *_: object) -> None:
        if self in _pauses:
            gc.enable()
            _pauses.discard(self)


def _after_fork() -> None:
    """The thread that paused it is not in the child."""
    while _pauses:
        next(iter(_pauses)).__exit__()


os.register_at_fork(after_in_child=_after_fork)
