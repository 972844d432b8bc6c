"""The catalog: a state machine with no I/O. It is told the time, and what it wants done collects in `effects`."""

from __future__ import annotations

from itertools import chain, zip_longest

from streamq.engine.effects import Effect, Free
from streamq.engine.records import Unit
from streamq.engine.stream import Stream
from streamq.engine.table import Clock
from streamq.errors import UsageError
from streamq.protocol import Attach


class Catalog:
    def __init__(self, now: float = 0.0) -> None:
        self.clock = Clock(now)
        self.effects: list[Effect] = []
        self.streams: dict[str, Stream] = {}
        self.frayed: set[Unit] = set()  # beside those that the streams know of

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
            old.waits.move_to(stream)
        stream.table.effects, stream.table.clock = self.effects, self.clock
        self.streams[stream.name] = stream

    def upcoming(self, nbytes: int, *, open_only: bool) -> list[Unit]:
        """About `nbytes` of the units that tasks will read, the soonest first. Tasks are taken to advance alike."""
        tasks = [task for stream in self.streams.values() for task in stream.tasks.values()]
        queues = [task.backlog.upcoming() for task in tasks if task.consumers or not open_only]
        found: dict[Unit, None] = {}
        for unit in chain.from_iterable(zip_longest(*queues)):
            if unit is not None and unit not in found:
                found[unit] = None
                if (nbytes := nbytes - unit.nbytes) <= 0:
                    break
        return list(found)

    def take_frayed(self) -> set[Unit]:
        frayed, self.frayed = self.frayed, set()
        for stream in self.streams.values():
            frayed |= stream.table.frayed
            stream.table.frayed.clear()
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

    def drain(self) -> list[Effect]:
        effects = self.effects.copy()
        self.effects.clear()
        return effects
