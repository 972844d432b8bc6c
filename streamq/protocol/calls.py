"""Matches answers to requests, for every side that asks: a client, a consumer, a store or the catalog."""

from __future__ import annotations

import asyncio
import itertools
import logging
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any

from streamq.errors import StorageError, StreamqError
from streamq.protocol import messages as p

_log = logging.getLogger(__name__)

OnAnswer = Callable[[Any, StreamqError | None], None]  # gets a value, or an error


class Pending:
    """The requests that wait for an answer, by id. Each is answered once: a late or unknown answer is ignored.

    It takes no lock, so one thread may add requests, even from a finalizer, while another answers them.
    """

    def __init__(self) -> None:
        self.ids = itertools.count(1)
        self.waiting: dict[int, tuple[Any, OnAnswer]] = {}  # oldest first
        self.failure: StreamqError | None = None

    def add(self, on_answer: OnAnswer, request: object = None) -> int:
        """Give a request its id. `request` is kept in `waiting`, for an owner that may have to send it again."""
        self.waiting[id := next(self.ids)] = request, on_answer
        return id

    def expect(self, future: asyncio.Future[Any] | Future[Any]) -> int:
        """`add`, with a future that gets the answer unless it is done by then. After `close`, it fails at once."""

        def complete(value: Any, error: StreamqError | None) -> None:
            if not future.done():
                future.set_result(value) if error is None else future.set_exception(error)

        id = self.add(complete)
        if self.failure is not None:
            self.close(self.failure)
        return id

    def resolve(self, id: int, value: Any = None, error: StreamqError | None = None) -> None:
        if (entry := self.waiting.pop(id, None)) is not None:
            entry[1](value, error)

    def answered(self, answer: p.Reply | p.Failure) -> None:
        if isinstance(answer, p.Failure):
            self.resolve(answer.id, None, answer.error())
        else:
            self.resolve(answer.id, answer.value)

    def close(self, error: StreamqError) -> None:
        """No more answers will come. Each request fails with a copy of `error`, so that no two share a traceback."""
        self.failure = error
        for id in list(self.waiting):
            self.resolve(id, None, type(error)(str(error)))


class Calls(Pending):
    """The questions that the catalog asks a store, or a store the catalog."""

    def __init__(self, send: Callable[[p.Message], None]) -> None:
        super().__init__()
        self._send = send

    async def ask(self, question: p.Call) -> Any:
        """It waits no longer than the other side lives."""
        question.id = self.expect(future := asyncio.get_running_loop().create_future())
        if not future.done():
            self._send(question)
        return await future


async def answer_with(send: Callable[[p.Message], None], id: int, work: Callable[[], Awaitable[object]]) -> None:
    """Do the work for a request, and send its result or its error."""
    try:
        send(p.Reply(id, await work()))
    except Exception as error:  # noqa: BLE001 - one request must not stop the engine for the others
        send(failure_of(id, error))


def failure_of(id: int, error: Exception) -> p.Failure:
    if not isinstance(error, StreamqError):
        _log.error("a request failed inside the engine", exc_info=error)
        error = StorageError(f"the engine could not finish the request: {error!r}")
    return p.Failure.of(id, error)
