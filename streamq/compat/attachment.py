"""A process's hold on its job's engine."""

from __future__ import annotations

import contextlib
import os
from typing import Any

from streamq.compat.engines import reach_engine
from streamq.compat.settings import Settings
from streamq.inner.bridge import Bridge
from streamq.inner.tables import Loose, Tables

_NOTES = "transfer_queue.notes"  # a stream whose one key's tags tell every process what the first has set up


class Attachment:
    """It need not be closed. So `stack` holds plain callbacks: a generator would be finalised at exit, and hang."""

    def __init__(self, settings: Settings, loose: Loose, may_start: bool) -> None:
        self.pid = os.getpid()
        self.bridge = Bridge()
        with contextlib.ExitStack() as stack:
            stack.callback(self.bridge.close)
            engine = reach_engine(settings, may_start)
            self.client = self.bridge.call(engine.__aenter__())
            stack.callback(lambda: self.bridge.call(engine.__aexit__(None, None, None)))
            if settings.durable:
                self.note({"durable": True})
            self.tables = Tables(self.client, loose, bool(self.notes().get("durable")))
            self.stack = stack.pop_all()

    def notes(self) -> dict[str, Any]:
        async def read() -> dict[str, Any]:
            return (await (await self.client.stream(_NOTES, keep=True)).list_tags()).tags.get("notes", {})

        return self.bridge.call(read())

    def note(self, notes: dict[str, Any]) -> None:
        async def write() -> None:
            await (await self.client.stream(_NOTES, keep=True)).put("notes", {}, tags=notes)

        self.bridge.call(write())

    def restore(self, path: str) -> None:
        """Restore the tables, but keep this run's notes: the checkpoint's describe the run that saved it."""
        notes = self.notes()
        self.bridge.call(self.tables.restore(path))
        self.note(dict.fromkeys(self.notes()) | notes)

    def close(self) -> None:
        if self.pid == os.getpid():
            self.stack.close()
