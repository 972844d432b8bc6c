"""A real engine in this process, and clients that speak to it with no socket in between."""

import asyncio
import contextlib
import tempfile
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Any

from streamq.config.options import EngineOptions
from streamq.engine.engine import Engine, running_engine
from streamq.engine.node.conversation import Conversation, Handler
from streamq.protocol import messages as p

_TURNS_MAX = 50


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="streamq-fuzz-", dir="/dev/shm") as directory:  # where a sync is free
        yield Path(directory)


@contextlib.asynccontextmanager
async def engine_here(data_dir: Path | None = None, **more: Any) -> AsyncIterator[Engine]:
    options = EngineOptions(
        address="ipc://@unbound", memory_bytes=1 << 20, data_dir=bytes(data_dir) if data_dir else None, **more
    )
    async with running_engine(options) as engine:
        yield engine


async def quieten(engine: Engine) -> None:
    """Give the work that was left to tasks and threads a moment."""
    for _ in range(_TURNS_MAX):
        await asyncio.sleep(0)
        if not (engine.node.tiers.busy or engine.node.tiers.transfers.loading):
            return
        await asyncio.sleep(0.001)


class _Confined:
    """No path that the fuzzer made up reaches the engine."""

    def __init__(self, session: Handler[p.Request], directory: Path) -> None:
        self._session, self._directory = session, directory

    def handle(self, request: p.Request) -> None:
        if isinstance(request, p.Checkpoint | p.Restore):
            request.path = bytes(self._directory / "checkpoint")
        self._session.handle(request)

    def leave(self) -> None:
        self._session.leave()

    def close(self) -> None:
        self._session.close()


class Client(Conversation[p.Request]):
    def __init__(self, engine: Engine, directory: Path) -> None:
        super().__init__(p.request_deframer(), self._note)
        self.engine = engine
        self._directory = directory
        self.heard: list[p.Message] = []
        self.receive(p.greeting())

    def greet(self, greeting: bytes) -> Handler[p.Request]:
        return _Confined(self.engine.open_session(self.send, self.close), self._directory)

    def say(self, message: p.Message) -> None:
        with self.engine.node.turn:
            self.receive(p.frame(message))

    def grant(self, commit: p.Commit) -> None:
        """Reserve space for a commit, and point it there."""
        self.say(p.Reserve(1, commit.stream, commit.nbytes, commit.keys, True, False))
        if self.heard and isinstance(reply := self.heard[-1], p.Reply) and isinstance(reply.value, tuple | list):
            commit.offset = reply.value[0]

    def _note(self, message: p.Message) -> None:
        p.frame(message)  # as a connection would
        self.heard.append(message)
