"""Matches answers to requests, for every side that asks: a client, a consumer, a store or the catalog."""

from __future__ import annotations

import asyncio
import itertools
import logging
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any

from anyio.abc import TaskGroup

from streamq.errors import EngineUnavailable, StorageError, StreamqError
from streamq.protocol import messages as p
from streamq.protocol.cluster import Answer, Ask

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


class Calls:
    """Questions and answers between the catalog and a store, in either direction."""

    def __init__(self, send: Callable[[p.Message], None], tasks: TaskGroup, settle: Callable[[], None]) -> None:
        self._send = send
        self._tasks = tasks
        self._settle = settle
        self._pending = Pending()

    async def ask(self, question: Ask) -> Any:
        """It waits no longer than the other side lives."""
        question.id = self._pending.expect(future := asyncio.get_running_loop().create_future())
        if not future.done():
            self._send(question)
        return await future

    def answered(self, answer: Answer) -> None:
        self._pending.resolve(answer.id, answer.value, answer.failure.error() if answer.failure else None)

    def serve(self, question: Ask, work: Callable[[], Awaitable[object]]) -> None:
        async def run() -> None:
            try:
                answer = Answer(question.id, await work())
            except StreamqError as error:
                answer = Answer(question.id, None, p.Failure.of(0, error))
            except Exception as error:  # noqa: BLE001 - one request must not stop the node
                _log.exception("a request between nodes failed")
                answer = Answer(question.id, None, p.Failure.of(0, StorageError(f"a node failed: {error!r}")))
            self._send(answer)
            self._settle()

        self._tasks.start_soon(run)

    def close(self, why: str) -> None:
        self._pending.close(EngineUnavailable(why))
