"""An engine to kill and restart. A test file that imports `server` and `sq` has them as fixtures."""

import asyncio
import contextlib

import pytest

import streamq
from tests import support


class Server:
    """`streamq serve` at a fixed address."""

    def __init__(self, root):
        self.data = root / "data"
        self.address = None
        self._args = "--memory", "1MiB", "--data-dir", self.data, "--spill-dir", root / "spill"
        self._running = contextlib.ExitStack()
        self.kill = self._running.close
        self.start()

    def start(self):
        self.address = self._running.enter_context(support.serve(*self._args, address=self.address)).address

    async def restart(self):
        self.kill()
        await asyncio.to_thread(self.start)


@pytest.fixture
def server(no_leaks, tmp_path):
    server = Server(tmp_path)
    yield server
    server.kill()


@pytest.fixture
async def sq(server):
    async with streamq.connect(server.address) as client:
        yield client
