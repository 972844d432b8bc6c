"""Work on a stream that outlasts the request which began it.

While a stream has a chore, the requests for it are *held*, in the order that they came. So no client sees a change half
made, and a chore may count on the stream being as it left it. The other streams go on meanwhile.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from streamq.engine import slices
from streamq.engine.slices import Work

NO_STREAM = ""  # for work on what no request can reach any more
_STANDING_BY = -1


@dataclass(slots=True)
class _Queue:
    work: deque[Work[None]] = field(default_factory=deque)
    held: deque[tuple[Callable[[], None], int]] = field(default_factory=deque)  # each with its cost, in samples


class Chores:
    def __init__(self) -> None:
        self.queues: dict[str, _Queue] = {}  # by stream. The one that has waited longest for its turn is first
        self.fresh: list[str] = []  # whose queues have yet to have a turn
        self._running: str | None = None

    def add(self, stream: str, work: Work[None]) -> None:
        """It starts once the present request, and the stream's earlier chores, are done."""
        if stream not in self.queues:
            self.queues[stream] = _Queue()
            self.fresh.append(stream)
        self.queues[stream].work.append(work)

    def add_for_all(self, streams: Sequence[str], work: Work[None]) -> None:
        """One chore that holds the requests of several streams, none of which has another."""
        over: list[bool] = []

        def lead() -> Work[None]:
            try:
                yield from work
            finally:
                over.append(True)

        def stand_by() -> Work[None]:
            while not over:
                yield _STANDING_BY

        for index, stream in enumerate(streams):
            self.add(stream, stand_by() if index else lead())

    def is_working(self, stream: str) -> bool:
        """If not, the stream's invariants hold."""
        return stream in self.queues and bool(self.queues[stream].work)

    def in_turn(self, stream: str, request: Callable[[], None], cost: int = 1) -> None:
        if stream in self.queues and stream != self._running:
            self.queues[stream].held.append((request, cost))
        else:
            request()

    def run(self, *, only_fresh: bool) -> None:
        """Do one slice of work, over all streams."""
        names, self.fresh, left = self.fresh if only_fresh else list(self.queues), [], slices.SLICE
        while names and left > 0:
            for name in names:
                if left > 0:
                    left = self._run(name, left)
            names, self.fresh = self.fresh, []

    def _run(self, name: str, left: int) -> int:
        queue, self._running = self.queues[name], name
        try:
            while left > 0 and (queue.work or queue.held):
                if not queue.work:
                    request, cost = queue.held.popleft()
                    left -= cost
                    request()
                elif (spent := next(queue.work[0], None)) is None:  # as it also is after it has raised
                    queue.work.popleft()
                elif spent == _STANDING_BY:
                    break
                else:
                    left -= spent
        finally:
            del self.queues[name]
            self._running = None
            if queue.work or queue.held:
                self.queues[name] = queue
        return left
