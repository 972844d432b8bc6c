"""A process's hold on its job's engine, and on the job's streams there."""

from __future__ import annotations

import contextlib
import logging
import os
from typing import Any

import anyio

from streamq import Stream
from streamq.compat.conventions import Conventions
from streamq.compat.engines import reach_engine
from streamq.compat.membership import Membership, join_job, tell_children
from streamq.compat.settings import PARENTS_ENGINE, Settings
from streamq.errors import StreamqError
from streamq.inner.bridge import Bridge
from streamq.inner.jobs import NOTES, TEMPORARY, job_of, prefix_of
from streamq.inner.tables import Tables, is_deleted

_log = logging.getLogger(__name__)
_END_PATIENCE_S = 10.0


class Attachment:
    """It need not be closed. So `stack` holds plain callbacks: a generator would be finalised at exit, and hang."""

    def __init__(
        self, settings: Settings, may_start: bool, resumed: Membership | None = None, *, describing: bool = False
    ) -> None:
        self.conventions = Conventions()
        self.pid = os.getpid()
        self._stays_in_job = resumed is not None
        self.bridge = Bridge()
        with contextlib.ExitStack() as stack:
            stack.callback(self.bridge.close)
            held = contextlib.AsyncExitStack()
            stack.callback(lambda: self.bridge.call(held.aclose()))
            self.client = self.bridge.call(held.enter_async_context(reach_engine(settings, may_start)))
            self.membership = self.bridge.call(join_job(self.client, settings, resumed))
            self.job, ends_job, _ = self.membership
            held.push_async_callback(self._leave_job)
            tell_children(held, PARENTS_ENGINE, self.client.address)
            # While this is open the engine knows that the job lives, so it must outlast what the job's tables outlast.
            self._notes = self.bridge.call(self._open_notes(settings.durable and ends_job))
            if settings.durable:
                self.note({"durable": True})
            if settings.durable and ends_job:
                _log.warning("streamq: these partitions end with this job: to keep them for the next, set STREAMQ_JOB")
            self.tables = Tables(self.client, self.job, describing, bool(self.notes().get("durable")))
            self.stack = stack.pop_all()

    @property
    def is_over(self) -> bool:
        """Whether its engine or its job has ended."""
        return self.tables.failed or is_deleted(self._notes)

    @property
    def has_outlived_job(self) -> bool:
        return is_deleted(self._notes) and self.job.startswith(TEMPORARY)

    def notes(self) -> dict[str, Any]:
        async def read() -> dict[str, Any]:
            return (await (await self._open_notes()).list_tags()).tags.get("notes", {})

        return self.bridge.call(read())

    def note(self, notes: dict[str, Any]) -> None:
        async def write() -> None:
            await (await self._open_notes()).put("notes", {}, tags=notes)

        self.bridge.call(write())

    def note_until_closed(self, notes: dict[str, Any]) -> None:
        """An engine that outlives this job would otherwise give them to the next of its name."""
        self.note(notes)

        @self.stack.callback
        def withdraw() -> None:
            if not self.is_over:
                with contextlib.suppress(StreamqError):
                    self.note(dict.fromkeys(notes))

    def close(self, *, stay_in_job: bool = False) -> None:
        if self.pid == os.getpid():
            self._stays_in_job = stay_in_job
            self.stack.close()

    async def _open_notes(self, durable: bool = False) -> Stream:
        return await self.client.stream(prefix_of(self.job) + NOTES, keep=True, durable=durable or None)

    async def _leave_job(self) -> None:
        if not self._stays_in_job:
            with self.membership.claim:
                if self.membership.ends_it:
                    await self._end_job()

    async def _end_job(self) -> None:
        """If the engine is away, it deletes them itself, later."""
        with anyio.move_on_after(_END_PATIENCE_S), contextlib.suppress(StreamqError):
            await self.client.delete_stream(self._notes.name)  # first, so that the others hear why the rest go
            for name in await self.client.streams():
                if job_of(name) == self.job:
                    await self.client.delete_stream(name)
