"""Group commit: an idle producer sends at once, and what arrives meanwhile forms the next unit.

It is a state machine on the event loop, driven by the engine's answers, so a put costs one future and no task. A unit
is applied whole or not at all; one that fails is halved and tried again, until only the bad put's caller is left.
"""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from functools import lru_cache, partial
from itertools import chain
from operator import attrgetter, methodcaller
from typing import Any

from streamq.client.arguments import check_names
from streamq.client.connection.channel import NotApplied
from streamq.client.connection.link import Hold
from streamq.client.connection.stream_channel import StreamChannel
from streamq.client.connection.waiting import ANSWER_PATIENCE_S, outlast
from streamq.client.write.blobs import SentBlobs
from streamq.client.write.capture import Captured, too_large
from streamq.client.write.packer import Packer
from streamq.client.write.permit import current_permit
from streamq.client.write.slab import Slab
from streamq.errors import BlobsMissing, Repeated, SchemaError, StorageError, StreamqError, Timeout, Whole, name_some
from streamq.net.bulk import Unreachable
from streamq.protocol import messages as p
from streamq.sizes import KiB, MiB
from streamq.units.blocks import draft_of
from streamq.units.copying import ON_LOOP_BYTES_MAX
from streamq.units.leaves import BLOB_BYTES_MIN, NARROWING_MAX
from streamq.units.pack import Draft
from streamq.units.private_memory import HostPool
from streamq.units.study import Misjudged
from streamq.units.values import ValueCodec

UNIT_BYTES_MAX = 4 * MiB  # of a coalesced unit, as one sample that stays keeps its whole unit in memory
UNIT_ROWS_MAX = 1024
_CARRIED_BYTES_MAX = 320 * KiB  # over TCP, a unit this small goes inside its commit, which saves two round trips
_COMMITS_IN_FLIGHT_MAX = 2
_WITH_LEAVES_BYTES_MAX = 128 * MiB  # of coalesced writes, whose blobs are freed one by one
_AMONG_OTHERS_BYTES_MAX = 2 * UNIT_BYTES_MAX  # of one unit among the many that a turn of the loop may write
_RECHECK_S = 0.01
_future, _keys, _tags, _versions, _values, _edit, _permit = map(
    attrgetter, ("future", "keys", "tags", "versions", "values", "edit", "permit")
)
_is_done = methodcaller("done")


class Write:
    """One call's data. A `single` holds one value per name, and may share a unit; otherwise `values` are columns."""

    in_place = False  # the future gets a `Commit` and the `Draft`, once there is space; its owner sends it
    sent: p.Commit | None = None
    resent = False  # after a push that failed, perhaps only because its node was paused
    lacking: tuple[bytes, ...] = ()  # blobs that it must bring, whoever else has sent them
    edit: p.Edit | None = None  # only a `single` has one
    compare: Callable[[SchemaError], Awaitable[None]] | None = None  # reads what the engine asks about
    intent: p.Intent | None = None  # only a write that is not `single` has one
    permit: int | None = None
    shared = False  # its columns have one row, for all its keys
    packing: Future[Any] | None = None  # a thread is reading its tensors
    ticket: _Ticket | None = None
    before: set[Write] | None = None  # unfinished writes to the same keys, which go first
    after: list[Write] | None = None
    over: asyncio.Event | None = None  # if it was cancelled, and somebody waits for the engine's answer

    def __init__(
        self,
        future: asyncio.Future[Any],
        keys: Sequence[str],
        fields: dict[str, Any],
        tags: Sequence[p.Tags | None],
        versions: Sequence[int | None],
        create: bool,
        single: bool,
    ) -> None:
        self.future = future
        self.keys = self.order = keys  # it keeps its order among the writes to the keys in `order`
        self.names = tuple(fields)
        self.values = tuple(fields.values())
        self.tags = tags
        self.versions = versions
        self.create = create
        self.single = single
        self.fences = fields.fences if type(fields) is Captured else None


class _Ticket:
    """Writes that wait for space together."""

    def __init__(self, writes: list[Write], request: p.Reserve) -> None:
        self.writes = writes
        self.request = request


@lru_cache(maxsize=256)
def _field_names(names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(check_names(names, "field name"))


class Coalescer:
    def __init__(
        self, stream: str, channel: StreamChannel, slab: Slab, packer: Packer, codec: ValueCodec, pool: HostPool
    ) -> None:
        self.describing = False  # a write then gives its unit's `Description` and its first row there, or None
        self._stream = stream
        self._channel = channel
        self._slab = slab
        self._codec = codec
        self._packer = packer
        self._pool = pool
        self._unit_bytes_max = min(UNIT_BYTES_MAX, channel.link.welcome.budget_bytes // 32)
        self._leaf_bytes_max = min(_WITH_LEAVES_BYTES_MAX, channel.link.welcome.budget_bytes // 16)
        self._queue: list[Write] = []
        self._behind: deque[list[Write]] | None = None  # a unit whose leaves a thread is studying, in their order
        self._blobs = SentBlobs()
        self._latest: dict[str, Write] = {}
        self._comparisons: set[asyncio.Task[None]] = set()
        self._scheduled = False
        self._lone = False  # writes have been coming one by one, so the next does not wait a turn for company
        self._reserving = self._committing = self._writing = 0

    @property
    def idle(self) -> bool:
        return not (self._reserving or self._committing or self._behind is not None)

    def is_writing(self, keys: Sequence[str]) -> bool:
        return not self._latest.keys().isdisjoint(keys)

    def write(self, write: Write, timeout: float | None) -> Awaitable[Any]:
        self.add(write, self._lone and not self._queue and self.idle)
        return self._outcome(write, timeout)

    def commit(self, commit: p.Commit, timeout: float | None) -> Awaitable[Any]:
        """Send the commit of a unit that was written in place. Later writes to its keys wait for the answer."""
        write = Write(self._channel.loop.create_future(), commit.keys, {}, (), (), commit.create, False)
        write.sent = commit
        self._channel.request((commit, lambda _, error: self._finish([write], error)))
        self._latest |= {key: write for key in write.order if key not in self._latest}
        return self._outcome(write, timeout)

    async def _outcome(self, write: Write, timeout: float | None) -> Any:
        if timeout is not None:
            timer = self._channel.loop.call_later(timeout, self._time_out, write, timeout)
            write.future.add_done_callback(lambda _: timer.cancel())
        try:
            return await write.future
        except asyncio.CancelledError:
            self._withdraw(write)
            if write.packing is not None:
                await outlast(write.packing)
            raise

    async def settle_cancelled(self, keys: Sequence[str]) -> None:
        """Wait for the cancelled writes to these keys that may yet be applied. The others may be waiting for room."""
        found: set[Write] = set()
        writes = {self._latest[key] for key in keys if key in self._latest} if self._latest else set()
        while writes:
            found |= writes
            writes = {earlier for write in writes for earlier in write.before or ()} - found
        answers = []
        for write in found:
            if write.sent is not None and write.future.cancelled():
                self._withdraw(write)
                write.over = write.over or asyncio.Event()
                answers.append(write.over)
        for answer in answers:
            await answer.wait()

    def add(self, write: Write, at_once: bool = False) -> None:
        latest, write.permit = self._latest, current_permit(self._channel, self._stream)
        for key in write.order:
            earlier = latest.get(key)
            latest[key] = write
            if earlier is not None and earlier not in (write.before or ()):
                write.before = {earlier, *(write.before or ())}
                earlier.after = [*(earlier.after or ()), write]
        if write.before:
            return
        if at_once:
            self._start([write])
        else:
            self._queue.append(write)
            if not self._scheduled:
                self._schedule()

    def _schedule(self) -> None:
        if self._queue and not self._scheduled and self._committing < _COMMITS_IN_FLIGHT_MAX and self._behind is None:
            self._scheduled = True
            self._channel.loop.call_soon(self._flush)

    def _flush(self) -> None:
        self._scheduled = False
        queue, self._queue = self._queue, []
        self._lone = len(queue) == 1 and self.idle
        groups: dict[object, list[Write]] = {}
        for write in queue:
            groups.setdefault((write.names, write.create) if write.single else write, []).append(write)
        for writes in groups.values():
            self._start_in_parts(writes, UNIT_ROWS_MAX)

    def _start_in_parts(self, writes: list[Write], most: int) -> None:
        for first in range(0, len(writes), most):
            self._start(writes[first : first + most])

    def _start(self, writes: list[Write]) -> None:
        if self._behind is not None:
            self._behind.append(writes)
            return
        if any(map(_is_done, map(_future, writes))) and not (writes := self._still_wanted(writes)):
            return
        try:
            self._channel.check_open()
            draft = self._draft(writes)
            parts = -(-draft.nbytes // self._unit_bytes_max)
            if draft.leaves:
                parts = max(parts, self._parts_for_leaves(draft, writes))
            if parts > 1 and len(writes) > 1:
                self._start_in_parts(writes, max(1, len(writes) // parts))
            elif draft.leaves:
                self._study(writes, draft)
            else:
                self._place(writes, draft)
        except Exception as error:  # noqa: BLE001 - whatever a value raises belongs to its caller, not to the loop
            self._failed(writes, error)

    def _parts_for_leaves(self, draft: Draft, writes: list[Write]) -> int:
        budget_bytes = self._channel.link.welcome.budget_bytes
        if (nbytes := sum(leaf.nbytes for leaf in draft.leaves if leaf.is_scattered)) > NARROWING_MAX * budget_bytes:
            raise too_large(f"{name_some(writes[0].keys)} of stream {self._stream!r}", nbytes, budget_bytes)
        apart = sum(leaf.nbytes for leaf in draft.leaves if leaf.nbytes >= BLOB_BYTES_MIN and not leaf.card)
        within = draft.nbytes + sum(leaf.nbytes for leaf in draft.leaves) - apart
        return max(-(-apart // self._leaf_bytes_max), -(-within // self._unit_bytes_max))

    def _study(self, writes: list[Write], draft: Draft) -> None:
        """Find the digests and the narrowest types of its leaves."""
        study = self._blobs.study(draft, shareable=not any(write.in_place or write.edit for write in writes))
        if study.nbytes <= UNIT_BYTES_MAX:
            study.run()
            self._arrange(writes, draft)
            return

        def studied(future: asyncio.Future[None]) -> None:
            behind, self._behind = self._behind or deque(), None
            try:
                future.result()
                if any(write.future.done() for write in writes):
                    self._start(writes)
                else:
                    self._channel.check_open()
                    self._arrange(writes, draft)
            except Exception as error:  # noqa: BLE001 - as in `_start`
                self._failed(writes, error)
            while behind and self._behind is None:
                self._start(behind.popleft())
            if self._behind is not None:
                self._behind += behind
            self._schedule()

        studying, self._behind = self._packer.run(study.run), deque()
        asyncio.wrap_future(studying).add_done_callback(studied)
        for write in writes:
            write.packing = studying

    def _arrange(self, writes: list[Write], draft: Draft) -> None:
        self._blobs.arrange(draft, {digest for write in writes for digest in write.lacking})
        self._place(writes, draft)

    def _place(self, writes: list[Write], draft: Draft) -> None:
        slow = self._reserving or writes[0].in_place or self._needs_thread(draft)
        if slow or (offset := self._slab.peek(draft.nbytes)) is None:
            self._reserve(writes, draft)
        else:
            self._commit(writes, draft, p.InArena(offset, draft.nbytes))

    def _needs_thread(self, draft: Draft) -> bool:
        """Units keep their order, so those behind a large one go through the thread too."""
        if draft.card is not None or self._writing:
            return True
        if draft.nbytes <= _CARRIED_BYTES_MAX or not self._channel.link.attached:
            return draft.nbytes > _CARRIED_BYTES_MAX
        return draft.source_bytes > ON_LOOP_BYTES_MAX or (draft.nbytes > _AMONG_OTHERS_BYTES_MAX and not self.idle)

    def _still_wanted(self, writes: list[Write]) -> list[Write]:
        """Leave out those that were cancelled or timed out: their tensors must not be read."""
        wanted = [write for write in writes if not write.future.done()]
        if len(wanted) < len(writes):
            self._finish([write for write in writes if write.future.done()], None)
        return wanted

    def _draft(self, writes: list[Write]) -> Draft:
        first = writes[0]
        rows = len(writes) if first.single or first.shared else len(first.keys)
        try:
            names = _field_names(first.names)
            if len(writes) == 1 and (
                draft := draft_of(names, first.values, None if first.single else rows, self._codec)
            ):
                return draft
            columns = zip(*map(_values, writes), strict=True) if first.single else first.values
            return Draft(rows, zip(names, columns, strict=True), self._codec)
        except SchemaError as error:
            where = f"{name_some(first.keys)} of stream {self._stream!r}"
            raise SchemaError(f"cannot put {where}: {error}", first.keys) from error.__cause__

    def _reserve(self, writes: list[Write], draft: Draft) -> None:
        keys = [key for write in writes for key in write.keys]
        ticket = _Ticket(writes, p.Reserve(0, self._stream, draft.nbytes, keys, writes[0].create, len(writes) > 1))
        ticket.request.stream_id = self._channel.opened.id
        self._channel.request((ticket.request, partial(self._reserved, ticket, draft)))
        self._reserving += 1
        for write in writes:
            write.ticket = ticket

    def _reserved(self, ticket: _Ticket, draft: Draft, grant: Any, error: StreamqError | None) -> None:
        offset, epoch = grant or (None, 0)
        self._reserving -= 1
        for write in ticket.writes:
            write.ticket = None
        writes = self._still_wanted(ticket.writes)
        problem: Exception | None = error
        redo = len(writes) < len(ticket.writes) and bool(draft.leaves)  # its size depends on who is left
        if offset is not None and writes and not redo:
            try:
                draft = draft if len(writes) == len(ticket.writes) else self._draft(writes)
                self._commit(writes, draft, p.InArena(offset, draft.nbytes, epoch))
                return
            except Exception as caught:  # noqa: BLE001 - as in `_start`
                problem = caught
        if offset is not None:
            self._channel.link.send(p.GiveBack(offset))
        if problem is not None and writes:
            self._failed(writes, problem, again=len(ticket.writes) > 1)
        elif redo:
            self._start(writes)

    def _commit(self, writes: list[Write], draft: Draft, grant: p.InArena) -> None:
        offset, nbytes, first, link = grant.offset, draft.nbytes, writes[0], self._channel.link
        memory = link.arena.writable[offset : offset + nbytes] if link.attached else self._pool.take(nbytes)
        threaded = self._needs_thread(draft) and not first.in_place
        if not threaded:
            draft.write(memory)
        if len(writes) == 1:
            keys, tags, versions = list(first.keys), list(first.tags), list(first.versions)
        else:
            keys, tags, versions = (list(chain.from_iterable(map(part, writes))) for part in (_keys, _tags, _versions))
        commit = p.Commit(
            0,
            self._stream,
            offset,
            nbytes,
            draft.layout.encoded,
            keys,
            tags if any(tags) else None,
            versions if versions.count(None) < len(versions) else None,
            first.create,
            lengths=draft.lengths,
            edits=list(map(_edit, writes)) if any(map(_edit, writes)) else None,
            shared=first.shared,
            describe=self.describing,
            intent=first.intent,
            stream_id=self._channel.opened.id,
        )
        if draft.leaves and not threaded:
            self._blobs.describe(draft, commit)
        if any(map(_permit, writes)):
            commit.permits = [write.permit for write in writes for _ in write.keys]
        if first.in_place:
            first.future.set_result((commit, draft))
            self._finish(writes, None)
            return
        if not threaded:
            if not link.attached:
                commit.unit = bytes(memory)
            self._slab.commit(commit, partial(self._committed, writes))
        else:
            self._pack(writes, draft, memory, grant, commit)
        self._committing += 1
        for write in writes:
            write.sent = commit

    def _pack(self, writes: list[Write], draft: Draft, memory: memoryview, grant: p.InArena, commit: p.Commit) -> None:
        """Have a thread write the unit, and then send the commit."""
        channel = self._channel
        fences = [write.fences[draft.card] for write in writes if write.fences and draft.card in write.fences]

        def packed(future: asyncio.Future[p.InPool | None]) -> None:
            self._writing -= draft.card is None
            try:
                commit.tail = None if future.exception() else future.result()
                commit.nbytes = draft.nbytes if commit.tail is None else draft.head_bytes
                if channel.link is not hold.link or not channel.connected:
                    raise channel.failure or NotApplied("the engine restarted")
                future.result()
                if draft.leaves:
                    self._blobs.describe(draft, commit)
                channel.request((commit, partial(self._committed, writes)))
                hold.farewell = None
            except Exception as error:  # noqa: BLE001 - as in `_start`
                if commit.tail is not None:
                    self._packer.give_back(commit.tail)
                if isinstance(error, Unreachable):  # a ping waits for an engine that is paused or restarting
                    channel.request((p.Ping(0), partial(pinged, error)))
                else:
                    self._committed(writes, None, error)
            hold.end()

        def pinged(error: Exception, _: object, failure: StreamqError | None) -> None:
            if channel.link is not hold.link or not writes[0].resent:
                error = NotApplied(str(error))
            for write in writes:
                write.resent |= channel.link is hold.link
            self._committed(writes, None, failure or error)

        packing = self._packer.pack(channel.link, draft, memory, grant, fences)
        hold = Hold(channel.link, p.GiveBack(grant.offset))
        self._writing += draft.card is None
        asyncio.wrap_future(packing).add_done_callback(packed)
        for write in writes:
            write.packing = packing

    def _committed(self, writes: list[Write], description: Any, error: Exception | None) -> None:
        self._committing -= 1
        if error is None:
            for row, write in enumerate(writes if description else ()):
                if not write.future.done():
                    write.future.set_result((description, row))
            self._finish(writes, None)
        else:
            self._failed(writes, error, again=isinstance(error, NotApplied))
        self._schedule()

    def _failed(self, writes: list[Write], error: Exception, again: bool = False) -> None:
        if isinstance(error, BlobsMissing | Misjudged):
            lacking = writes[0].lacking
            if isinstance(error, Misjudged):
                self._blobs.stop_guessing()
                error.__traceback__ = None  # its frames refer to it, and to the caller's values
            else:  # those that it brought have gone with the commit
                brought = [blob.digest for blob in writes[0].sent.blobs if blob.nbytes] if writes[0].sent else []
                lacking = (*map(bytes.fromhex, error.keys), *brought)
                self._blobs.forget(set(lacking))
            for write in writes:
                write.sent, write.lacking = None, lacking
            self._start(writes)
            return
        # A `StorageError` is no one sample's fault, and its unit may have been applied.
        if self._channel.failure is None and (again or len(writes) > 1) and not isinstance(error, StorageError):
            for write in writes:
                write.sent = None
            self._start_in_parts(writes, -(-len(writes) // 2))
        elif isinstance(error, Repeated | Whole):
            self._comparisons.add(task := self._channel.loop.create_task(self._compare(writes[0], error)))
            task.add_done_callback(self._comparisons.discard)
        else:
            self._finish(writes, error)

    async def _compare(self, write: Write, asked: SchemaError) -> None:
        """Send it again with the result. Later writes to its key wait meanwhile."""
        assert write.compare is not None
        write.sent = None
        try:
            if not write.future.done():
                await write.compare(asked)
        except Exception as error:  # noqa: BLE001 - as in `_start`
            self._finish([write], error)
        else:
            self._start([write])

    def _finish(self, writes: list[Write], error: Exception | None) -> None:
        latest = self._latest
        for write in writes:
            if not write.future.done():
                if error is None:
                    write.future.set_result(None)
                else:
                    write.future.set_exception(error)
            elif write.over is not None:
                write.over.set()
            for key in write.order:
                if latest.get(key) is write:
                    del latest[key]
            for follower in write.after or ():
                assert follower.before is not None
                follower.before.remove(write)
                if not follower.before:
                    self._queue.append(follower)
                    self._schedule()

    def _withdraw(self, write: Write) -> None:
        ticket = write.ticket
        if ticket is not None and all(other.future.done() for other in ticket.writes):
            self._channel.link.send(p.Withdraw(ticket.request.id))
        elif write.sent is not None and self._channel.connected:  # it may be waiting for room on another node
            self._channel.link.send(p.Withdraw(write.sent.id))

    def _time_out(self, write: Write, timeout: float) -> None:
        """Ask the engine why before failing. If this loop was merely blocked, the space comes ahead of that answer."""
        if write.future.done():
            return
        head = write
        while head.before:
            head = next(iter(head.before))

        def expire(reason: str) -> None:
            if not write.future.done() and not write.sent:
                what = f"{name_some(write.keys)} of stream {self._stream!r}"
                write.future.set_exception(Timeout(f"{what} was not put within {timeout:g} s: {reason}", write.keys))
                self._withdraw(write)

        def answered(reason: str | None, _: StreamqError | None) -> None:
            silence.cancel()
            if reason is not None:
                expire(reason)
            if write.sent is not None and not write.future.done():
                self._withdraw(write)
            loop.call_later(_RECHECK_S, self._time_out, write, timeout)

        loop = self._channel.loop
        silence = loop.call_later(ANSWER_PATIENCE_S, expire, "the engine does not answer")
        self._channel.request((p.WhyFull(0, head.ticket.request.id if head.ticket else 0), answered))
