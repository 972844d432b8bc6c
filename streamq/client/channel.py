"""Requests and their answers over a link, on one event loop."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Callable
from typing import Any

from streamq import protocol as p
from streamq.client.link import TICK_S, Link
from streamq.errors import EngineUnavailable, StreamqError, UsageError

Answer = Callable[[Any, StreamqError | None], None]


class Channel:
    def __init__(self, link: Link) -> None:
        self.link = link
        self.loop = asyncio.get_running_loop()
        self.on_recall: Callable[[], None] = lambda: None
        self.failure: StreamqError | None = None
        self._ids = itertools.count(1)
        self._pending: dict[int, Answer] = {}
        self._timer: asyncio.TimerHandle | None = None
        self.loop.add_reader(link.socket, self._read)

    def check(self) -> None:
        if self.link.forked or self.failure is not None:
            self.check_open()
        if asyncio.get_running_loop() is not self.loop:
            raise UsageError("this client belongs to another event loop: connect on this one, or use streamq.sync")

    def check_open(self) -> None:
        if self.link.forked:
            raise UsageError("this client belongs to the parent process: connect again after a fork")
        if self.failure is not None:
            raise type(self.failure)(str(self.failure))

    def request(self, *calls: tuple[p.Message, Answer | None]) -> None:
        """Send messages in one write. Each `Answer` is called once, later, with a value or an error."""
        for message, answer in calls:
            if answer is not None:
                assert isinstance(message, p.Call)
                message.id = next(self._ids)
        if self.failure is None:
            self.link.send(*[message for message, _ in calls])
        for message, answer in calls:
            if answer is not None and self.failure is not None:
                self.loop.call_soon(answer, None, self.failure)
            elif answer is not None:
                self._pending[message.id] = answer  # type: ignore[attr-defined]
        if self._timer is None and self._pending:
            self._timer = self.loop.call_later(TICK_S, self._tick)

    async def call(self, message: p.Call) -> Any:
        self.check()
        future: asyncio.Future[Any] = self.loop.create_future()

        def answer(value: Any, error: StreamqError | None) -> None:
            if future.cancelled():
                return
            if error is None:
                future.set_result(value)
            else:
                future.set_exception(error)

        self.request((message, answer))
        try:
            return await future
        except asyncio.CancelledError:
            if type(message) is p.Get:
                self.link.send(p.Release(message.id))
            raise

    def close(self) -> None:
        self._fail(EngineUnavailable(f"this client of {self.link.endpoint.address} is closed"))

    def _read(self) -> None:
        try:
            notices = self.link.receive()
        except StreamqError as error:
            self._fail(error)
            return
        for notice in notices:
            if isinstance(notice, p.Recall):
                self.on_recall()
            elif isinstance(notice, p.Reply | p.Plan | p.Failure) and (answer := self._pending.pop(notice.id, None)):
                if isinstance(notice, p.Failure):
                    answer(None, notice.error())
                else:
                    answer(notice.value if isinstance(notice, p.Reply) else notice, None)

    def _tick(self) -> None:
        self._timer = self.loop.call_later(TICK_S, self._tick) if self._pending else None
        if self._pending:
            try:
                self.link.tick()
            except EngineUnavailable as error:
                self._fail(error)

    def _fail(self, error: StreamqError) -> None:
        if self.failure is not None or self.link.forked:
            return
        self.failure = error
        self.loop.remove_reader(self.link.socket)
        if self._timer is not None:
            self._timer.cancel()
        self.link.send(p.Bye(0))
        pending, self._pending = self._pending, {}
        for answer in pending.values():
            answer(None, type(error)(str(error)))
        self.link.close()
