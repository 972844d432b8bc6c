"""Questions and answers between the catalog and a store, in either direction."""

from __future__ import annotations

import asyncio
import itertools
import logging
from collections.abc import Awaitable, Callable
from typing import Any

from anyio.abc import TaskGroup

from streamq.errors import EngineUnavailable, StorageError, StreamqError
from streamq.protocol import messages as p
from streamq.protocol.cluster import Answer, Ask

_log = logging.getLogger(__name__)


class Calls:
    def __init__(self, send: Callable[[p.Message], None], tasks: TaskGroup, settle: Callable[[], None]) -> None:
        self._send = send
        self._tasks = tasks
        self._settle = settle
        self._ids = itertools.count(1)
        self._pending: dict[int, asyncio.Future[Answer]] = {}
        self._gone: str | None = None

    async def ask(self, question: Ask) -> Any:
        """It waits no longer than the other side lives."""
        if self._gone is not None:
            raise EngineUnavailable(self._gone)
        question.id = next(self._ids)
        self._pending[question.id] = future = asyncio.get_running_loop().create_future()
        self._send(question)
        if (answer := await future).failure is not None:
            raise answer.failure.error()
        return answer.value

    def answered(self, answer: Answer) -> None:
        if (future := self._pending.pop(answer.id, None)) is not None and not future.done():
            future.set_result(answer)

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
        self._gone = why
        for id in list(self._pending):
            self.answered(Answer(id, None, p.Failure.of(0, EngineUnavailable(why))))
