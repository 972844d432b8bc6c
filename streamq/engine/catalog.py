"""The catalog: a state machine with no I/O. It is told the time, and what it wants done collects in `effects`."""

from __future__ import annotations

from streamq.engine.effects import Effect
from streamq.engine.stream import Stream
from streamq.errors import UsageError
from streamq.protocol import Attach


class Catalog:
    def __init__(self) -> None:
        self.effects: list[Effect] = []
        self.streams: dict[str, Stream] = {}

    def attach(self, request: Attach) -> None:
        stream = self.streams.get(request.stream) or Stream(request.stream, self.effects)
        stream.configure(request)
        self.streams[request.stream] = stream

    def stream(self, name: str) -> Stream:
        if name not in self.streams:
            raise UsageError(f"there is no stream {name!r}: open it with `stream({name!r})` first")
        return self.streams[name]

    def tick(self, now: float) -> None:
        for stream in self.streams.values():
            stream.tick(now)

    def drain(self) -> list[Effect]:
        effects = self.effects.copy()
        self.effects.clear()
        return effects
