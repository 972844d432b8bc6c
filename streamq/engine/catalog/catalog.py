"""The catalog: a state machine with no I/O. It is told the time, and what it wants done collects in `effects`."""

from __future__ import annotations

from collections.abc import Callable
from itertools import chain, zip_longest

from streamq.engine.catalog import stalls
from streamq.engine.catalog.effects import Effect, Free
from streamq.engine.catalog.samples.sample import Unit
from streamq.engine.catalog.samples.table import Clock
from streamq.engine.catalog.stream import Stream
from streamq.errors import UsageError
from streamq.protocol.messages import Alarm, Attach, Reserve


class Catalog:
    def __init__(self, now: float = 0.0) -> None:
        self.clock = Clock(now)
        self.effects: list[Effect] = []
        self.streams: dict[str, Stream] = {}
        self.installs = self.uses = 0
        self.alarm: Alarm | None = None  # the latest
        self.frayed: set[Unit] = set()  # beside those that the streams know of
        self.frayed_away: set[Unit] = set()  # whose copies on other nodes have yet to be told

    def attach(self, request: Attach) -> None:
        stream = self.streams.get(request.stream) or Stream(request.stream, self.effects, self.clock)
        stream.configure(request)
        self.streams[request.stream] = stream

    def stream(self, name: str) -> Stream:
        if name not in self.streams:
            raise UsageError(f"there is no stream {name!r}: open it with `stream({name!r})` first")
        return self.streams[name]

    def install(self, stream: Stream) -> None:
        """Take in a stream that was rebuilt elsewhere, in place of any of the same name, which has no consumers."""
        if (old := self.streams.get(stream.name)) is not None:
            for unit in old.table.units:
                unit.live = 0
                self.effects.append(Free(unit))
            stream.waits = old.waits
            stream.waits.move_to(stream)
        stream.table.effects, stream.table.clock = self.effects, self.clock
        self.streams[stream.name] = stream
        self.installs += 1

    def known(self, request: Reserve) -> int:
        stream = self.stream(request.stream)
        stream.check_keys(request.keys, request.create)
        return sum(map(stream.table.samples.__contains__, request.keys))

    def holders(self) -> str:
        return stalls.holders(self.streams.values())

    def deadlock(self, completions_blocked: bool, *, shed: bool = True) -> str | None:
        """Stragglers are dropped to end one, before any put fails; but not while there are other ways to make room."""
        stuck = stalls.deadlock(self.streams.values(), completions_blocked)
        tasks = (task for stream in self.streams.values() for task in stream.tasks.values())
        return None if stuck and shed and any(task.backlog.shed_stragglers() for task in tasks) else stuck

    def progress(self) -> object:
        tasks = (task for stream in self.streams.values() for task in stream.tasks.values() if task.consumers)
        return [(task, len(task.backlog.ready), task.backlog.leased, task.ledger.acked) for task in tasks]

    def upcoming(self, nbytes: int, *, open_only: bool, where: Callable[[Unit], bool] | None = None) -> list[Unit]:
        """Tasks are taken to advance alike. `where` chooses units other than this node's."""
        tasks = [task for stream in self.streams.values() for task in stream.tasks.values()]
        queues = [task.backlog.upcoming() for task in tasks if task.consumers or not open_only]
        found: dict[Unit, None] = {}
        for unit in chain.from_iterable(zip_longest(*queues)):
            if unit is not None and unit not in found and (where(unit) if where else not unit.away or unit.is_here):
                found[unit] = None
                if (nbytes := nbytes - unit.nbytes) <= 0:
                    break
        return list(found)

    def take_frayed(self) -> set[Unit]:
        frayed, self.frayed = self.frayed, set()
        for stream in self.streams.values():
            frayed |= stream.table.frayed
            stream.table.frayed.clear()
        self.frayed_away.update(unit for unit in frayed if unit.away is not None)
        return {unit for unit in frayed if unit.tail is None}

    def tick(self, now: float) -> None:
        self.clock.now = now
        for stream in self.streams.values():
            stream.tick()

    def wake(self) -> None:
        """Answer the waits that a round of changes has ended."""
        for stream in self.streams.values():
            if stream.waits:
                stream.waits.wake()
