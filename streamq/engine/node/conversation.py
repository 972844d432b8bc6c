"""A peer's byte stream as messages. A fault in it ends that peer's conversation, and no other."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

from streamq.errors import ProtocolError, StreamqError
from streamq.protocol import messages as p

_log = logging.getLogger(__name__)
M = TypeVar("M")
M_contra = TypeVar("M_contra", contravariant=True)


class Handler(Protocol[M_contra]):
    def handle(self, message: M_contra, /) -> None: ...

    def leave(self) -> None:
        """It is refused, but may still be using memory."""

    def close(self) -> None: ...


class Conversation(Generic[M]):
    def __init__(self, deframer: p.Deframer[M], send: Callable[[p.Message], None]) -> None:
        self.handler: Handler[M] | None = None
        self.failed = False
        self._deframer = deframer
        self._send = send
        self._greeting = b""

    def greet(self, greeting: bytes) -> Handler[M]:
        raise NotImplementedError

    def send(self, message: p.Message) -> None:
        if not self.failed:
            self._send(message)

    def receive(self, data: bytes) -> None:
        self._guarded(self._read, data)

    def hear(self, message: M) -> None:
        """A message that came by another road, already decoded."""
        if self.handler is not None:
            self._guarded(self.handler.handle, message)

    def close(self) -> None:
        handler, self.handler, self.failed = self.handler, None, True
        if handler is not None:
            handler.close()

    def _read(self, data: bytes) -> None:
        if self.handler is None:
            self._greeting += data
            if len(self._greeting) < p.GREETING.size:
                return
            self._greeting, data = self._greeting[: p.GREETING.size], self._greeting[p.GREETING.size :]
            self.handler = self.greet(self._greeting)
        for message in self._deframer.feed(data):
            if self.handler is not None:
                self.handler.handle(message)

    def _guarded(self, step: Callable[..., None], argument: object) -> None:
        try:
            if not self.failed:
                step(argument)
        except StreamqError as error:
            self._fail(error)
        except Exception as error:  # noqa: BLE001 - one client's request must not stop the others' engine
            _log.exception("a request failed inside the engine")
            self._fail(ProtocolError(f"the engine could not handle a request: {error!r}"))

    def _fail(self, error: StreamqError) -> None:
        """Say why, then ignore the peer. Memory that it may be using stays its own until it hangs up."""
        _log.warning("refused a client: %s", error)
        self.send(p.Failure.of(0, error))
        self.failed = True
        if self.handler is not None:
            self.handler.leave()
