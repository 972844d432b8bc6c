"""Threads that join in work which their caller is doing anyway."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue

from streamq.threads import spawn

_Inbox = SimpleQueue[Callable[[], None]]


class Helpers:
    """Up to `most` threads, started when first needed. They sleep between jobs, and last as long as the process."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def start(self, job: Callable[[], None]) -> None:
        """Run `job`, which must not raise, in an idle thread. If none is to be had, it is not run."""
        try:
            self._idle.pop().put(job)
        except IndexError:
            if self._vacancies.acquire(blocking=False):
                (inbox := _Inbox()).put(job)
                try:
                    spawn("copy", self._serve, inbox)
                except RuntimeError:  # the process is at its limit, or exiting
                    self._vacancies.release()

    def _reset(self) -> None:
        self._idle: deque[_Inbox] = deque()
        self._vacancies = threading.Semaphore(self._most)

    def _serve(self, inbox: _Inbox) -> None:
        while True:
            inbox.get()()
            self._idle.append(inbox)
