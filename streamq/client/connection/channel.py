"""Requests and their answers, on one event loop. It outlives the restart of an engine that has a data directory."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from streamq.client.connection.inbox import Inbox
from streamq.client.connection.link import TICK_S, Disconnected, Link, forked_error, reconnect
from streamq.errors import CapacityError, EngineUnavailable, StorageError, StreamqError, UsageError, stream_deleted
from streamq.protocol import messages as p
from streamq.protocol.calls import OnAnswer, Pending
from streamq.protocol.polling import Poller
from streamq.threads import spawn

_log = logging.getLogger(__name__)


class NotApplied(EngineUnavailable):
    """The engine restarted without this commit, and the space that it was written in is gone."""


@dataclass(eq=False, slots=True)
class Opened:
    """A stream that this client has opened."""

    name: str
    id: str
    durable: bool
    gone: Callable[[str], StreamqError] | None = None  # makes the error, once it has been deleted or wiped
    dtypes: dict[str, str] = field(default_factory=dict)  # its `schema`
    reached: int | None = None  # the version that this client has advanced it to


class Channel:
    def __init__(self, link: Link) -> None:
        self.link = link
        self.loop = asyncio.get_running_loop()
        self.on_recall: Callable[[], None] = lambda: None
        self.failure: StreamqError | None = None
        self.connected = True
        self.streams: dict[str, Opened] = {}  # but for those that were deleted
        self._dtypes: dict[str, dict[str, str]] = {}  # by stream id. They may come before `attach` has its answer
        self._catalog = link.welcome.catalog
        self._writer = secrets.token_hex(8)
        self._pending = Pending()
        self._poller = Poller()
        self.inbox = Inbox(self._pending, self._poller, lambda message: self.link.send(message))
        self._parts: dict[int, tuple[dict[str, p.Tags], list[str]]] = {}  # of the listings that are arriving
        self._timer: asyncio.TimerHandle | None = None
        self.loop.add_reader(link.socket.fileno(), self._read)  # uvloop would keep a socket open in a forked child

    def check(self, stream: Opened | None = None) -> None:
        if self.link.forked or self.failure is not None or (stream is not None and stream.gone):
            self.check_open(stream)
        if asyncio.get_running_loop() is not self.loop:
            raise UsageError("this client belongs to another event loop: connect on this one, or use streamq.sync")

    def check_open(self, stream: Opened | None = None) -> None:
        if self.link.forked:
            raise forked_error()
        if self.failure is not None:
            raise type(self.failure)(str(self.failure))
        if stream is not None and stream.gone:
            raise stream.gone(stream.name)

    async def attach(self, request: p.Attach) -> Opened:
        """A stream that a restart wiped comes back to life, empty. One that was deleted does not."""
        id, durable = await self.call(request)
        if (known := self.streams.get(request.stream)) is not None and known.id != id and not known.gone:
            self._deleted(known.name, known.id)
        opened = self.streams.setdefault(request.stream, Opened(request.stream, id, durable))
        opened.id, opened.durable, opened.gone = id, durable, None
        opened.dtypes = self._dtypes.setdefault(id, {})
        return opened

    def request(self, *calls: tuple[p.Message, OnAnswer | None]) -> None:
        """Send messages in one write. Each `OnAnswer` is called once, later, with a value or an error."""
        waiting = self._pending.waiting
        messages: list[Any] = []
        for message, answer in calls:
            messages.append(message)
            if answer is not None:
                messages[-1].id = self._pending.add(answer, message)
                if type(message) is p.Commit and self.link.welcome.may_restart:
                    oldest = next(id for id, (other, _) in waiting.items() if type(other) is p.Commit)
                    message.writer = self._writer, oldest
        try:
            if self.connected:
                self.link.send(*messages)
        except CapacityError:  # too large to send, so no answer will come
            for message in messages:
                waiting.pop(getattr(message, "id", 0), None)
            raise
        self._poller.expect()
        if self.failure is not None:
            self.loop.call_soon(self._pending.close, self.failure)
        elif self._timer is None and waiting:
            self._timer = self.loop.call_later(TICK_S, self._tick)

    async def call(self, message: p.Call) -> Any:
        self.check()
        future: asyncio.Future[Any] = self.loop.create_future()

        def answer(value: Any, error: StreamqError | None) -> None:
            if future.cancelled():
                if type(value) is p.Plan:
                    self.link.send(p.Release(value.id))
            elif error is None:
                future.set_result(value)
            else:
                future.set_exception(error)

        self.request((message, answer))
        try:
            return await future
        except asyncio.CancelledError:
            if type(message) in (p.Get, p.Follow) and not future.cancelled():
                self.link.send(p.Release(message.id))
            elif isinstance(message, p.Watch | p.Restore):
                self.withdraw(message.id)
            raise

    def new_id(self) -> int:
        return next(self._pending.ids)

    def withdraw(self, id: int, *, failed: bool = False) -> None:
        """End a wait, permit, following or restore. One that a restart has left unanswered is not asked again."""
        if self.connected and not self.link.forked:
            self.link.send(p.Withdraw(id, failed))
        else:
            self._pending.waiting.pop(id, None)

    def close(self) -> None:
        self._fail(EngineUnavailable(f"this client of {self.link.endpoint.address} is closed"))

    def _read(self) -> None:
        self._poller.heard()
        try:
            notices = self.link.receive()
        except StreamqError as error:
            if isinstance(error, Disconnected) and self.link.welcome.may_restart:
                self._hang_up()
                spawn("reconnect", self._await_restart)
            else:
                self._fail(error)
            return
        for notice in notices:
            if isinstance(notice, p.Part):
                self._join_part(notice.id, notice.tags, notice.removed)
            elif isinstance(notice, (p.Reply, p.Failure)):
                if self._parts and notice.id in self._parts:
                    self._end_parts(notice)
                self._pending.answered(notice)
            elif isinstance(notice, p.Plan):
                if notice.id not in self._pending.waiting:  # the inbox gave it up
                    self.link.send(p.Release(notice.id))
                self._pending.resolve(notice.id, notice)
            elif isinstance(notice, p.StreamDeleted):
                self._deleted(notice.stream, notice.stream_id)
                # Again, behind an `attach` whose answer came in the same read, and which has yet to note the stream.
                self.loop.call_soon(self._deleted, notice.stream, notice.stream_id)
            elif isinstance(notice, p.Declared):
                self._dtypes.setdefault(notice.stream_id, {}).update(notice.dtypes)
            elif isinstance(notice, p.Recall):
                self.on_recall()
            elif isinstance(notice, p.Stalled):
                # In a turn of its own, so that a handler which raises loses none of these answers.
                self.loop.call_soon(_log.warning, "streamq: puts are waiting, as %s", notice.why)

    def _join_part(self, id: int, tags: dict[str, p.Tags], removed: list[str]) -> None:
        listing = self._parts.setdefault(id, ({}, []))
        listing[0].update(tags)
        listing[1].extend(removed)

    def _end_parts(self, answer: p.Reply | p.Failure) -> None:
        if isinstance(answer, p.Reply):
            self._join_part(answer.id, *answer.value[:2])
            answer.value[:2] = self._parts[answer.id]
        del self._parts[answer.id]

    def _deleted(self, name: str, id: str) -> None:
        self._dtypes.pop(id, None)
        if name in self.streams and self.streams[name].id == id:
            self.streams.pop(name).gone = stream_deleted

    def _tick(self) -> None:
        if self.link.is_open:
            self._read()  # after a socket's error uvloop calls its reader only once, which may not reach the end
        self._timer = self.loop.call_later(TICK_S, self._tick) if self._pending.waiting else None
        if self._pending.waiting and self.link.is_open:
            try:
                self.link.tick()
            except EngineUnavailable as error:
                self._fail(EngineUnavailable(str(error)))

    def _hang_up(self) -> None:
        self.connected = False
        self._parts.clear()
        self.inbox.close()
        if self.link.is_open:
            self.loop.remove_reader(self.link.socket.fileno())
            self.on_recall()
            self.link.send(p.Bye(0))
            self.link.close()

    def _fail(self, error: StreamqError) -> None:
        if self.failure is not None or self.link.forked:
            return
        self.failure = error
        self._hang_up()
        if self._timer is not None:
            self._timer.cancel()
        self._pending.close(error)

    def _await_restart(self) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            try:
                link = reconnect(self.link.endpoint, give_up=lambda: self.failure is not None)
            except StreamqError as error:
                self.loop.call_soon_threadsafe(self._fail, error)
            else:
                self.loop.call_soon_threadsafe(self._resume, link)

    def _resume(self, link: Link) -> None:
        if self.failure is not None:
            link.close()
            return
        self.link = link
        self.loop.add_reader(link.socket.fileno(), self._read)
        resume = p.Resume(0, self._writer, self._catalog, {name: opened.id for name, opened in self.streams.items()})
        self.request((resume, self._resumed))
        link.send(resume)

    def _resumed(self, value: Any, error: StreamqError | None) -> None:
        """Settle each call that the old engine left unanswered. Commits are never sent twice."""
        if error is not None:
            return
        applied, survivors, unsynced = value
        for name in self.streams.keys() - survivors:
            opened = self.streams[name]
            if opened.gone or (self._catalog != self.link.welcome.catalog and not opened.durable):
                opened.gone = _wiped
            else:
                self._deleted(name, opened.id)
        self.connected, self._catalog = True, self.link.welcome.catalog
        for id, (call, _) in list(self._pending.waiting.items()):
            stream = getattr(call, "stream", "")
            if getattr(call, "stream_id", "") and stream not in survivors:
                outcome: StreamqError | None = (_wiped if stream in self.streams else stream_deleted)(stream)
            elif type(call) is p.Commit and id in applied and call.stream in unsynced:
                outcome = StorageError(unsynced[call.stream])
            elif type(call) is p.Commit:
                outcome = None if id in applied else NotApplied("the engine restarted, and this write was not applied")
            elif isinstance(call, p.Bye | p.Unreachable):
                outcome = None
            elif isinstance(call, p.Checkpoint | p.Restore | p.DeleteStream | p.Resume):
                outcome = EngineUnavailable("the engine restarted before this call had finished: call it again")
            else:
                self.link.send(call)
                continue
            self._pending.resolve(id, None, outcome)


def _wiped(stream: str) -> EngineUnavailable:
    return EngineUnavailable(
        f"the engine restarted, and stream {stream!r} was not durable, so its samples are gone: open it again"
    )
