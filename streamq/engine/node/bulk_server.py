"""A node's bulk listener: sends readers the ranges that they were granted, and takes in remote writers' units."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import secrets
import socket
import time
from bisect import bisect_left
from collections import deque
from collections.abc import Awaitable, Iterable, Sequence
from functools import partial
from itertools import chain
from typing import TypeVar

import anyio
import msgspec

from streamq.address import format_tcp
from streamq.engine.node.fabric import Lender, Loan
from streamq.engine.node.tiers.copies import NO_ID, NOWHERE, Copy
from streamq.engine.node.tiers.tiers import Tiers
from streamq.engine.pins import Pin
from streamq.errors import AuthError, ProtocolError, Replan, SampleLost, StreamqError
from streamq.net import frames as f
from streamq.net import readiness
from streamq.net.access import SEAL_BYTES, is_sealed
from streamq.net.excerpts import Cutting
from streamq.net.records import DONTWAIT, Garbled, Records, pump
from streamq.protocol import messages as p
from streamq.sizes import KiB, format_size
from streamq.threads import thread_pool
from streamq.tiers.sparse import SparseUnit
from streamq.units.format import UnitView

_log = logging.getLogger(__name__)
_ON_THE_LOOP_BYTES_MAX = f.INLINE_BYTES_MAX
_THREAD_PATIENCE_S = 0.02  # then a slow peer is waited for on the loop, where it costs no thread
_THREADS = 16
_SLOW_READ_S = 1.0
T = TypeVar("T")


class BulkServer:
    def __init__(self, tiers: Tiers, lender: Lender | None, listener: socket.socket, network: p.Network) -> None:
        self.tiers = tiers
        self.lender = lender
        self.timeout_s = network.timeout_s
        self.key, self.encrypt = network.key, network.encrypt
        self.port: int = listener.getsockname()[1]
        self.grant_key = secrets.token_bytes(32)
        self.writers: dict[bytes, int] = {}  # the peers that may push, by their secret
        self.inboxes: dict[bytes, _Caller] = {}  # of the readers that listen, by their secret
        self.threads = thread_pool("serve", _THREADS)
        self.connections = self.sent_bytes = self.received_bytes = 0
        self.listener = listener
        self.reading: dict[_Caller, float] = {}  # those that have units pinned, and since when, the oldest first

    async def run(self) -> None:
        bytes(2048 * KiB)  # once it has freed such a block, glibc keeps the pages of smaller ones, such as answers'
        with self.threads:
            while True:
                sock, peer = await readiness.accept(self.listener)
                self.tiers.tasks.start_soon(_Caller(self, sock, format_tcp(*peer[:2])).serve)

    def stalled(self) -> str | None:
        """The oldest read, if it is slow. It is not cut off: the catalog would keep its units for the reader anyway."""
        caller, since = next(iter(self.reading.items()), (None, 0.0))
        if caller is None or (age_s := time.monotonic() - since) < _SLOW_READ_S:
            return None
        size = format_size(caller.pinned_bytes)
        return f"{size} is pinned by a reader at {caller.address}, which began {age_s:.0f} s ago and may be frozen"

    def stats(self) -> dict[str, int]:
        return {"connections": self.connections, "sent_bytes": self.sent_bytes, "received_bytes": self.received_bytes}


class _Caller:
    _records: Records  # once it has proved itself

    def __init__(self, server: BulkServer, sock: socket.socket, address: str) -> None:
        self.address = address
        self._server = server
        self._tiers = server.tiers
        self._socket, self._fd = sock, sock.fileno()
        self._frame: asyncio.Future[memoryview] | None = None  # the next request's, while that is awaited
        self._listening = False
        self._loop = asyncio.get_running_loop()
        self._timeout_s = server.timeout_s
        self._pin: Pin[Copy] = server.tiers.inventory.pins.take(())
        self._loan: Loan | None = None
        self._backlog: deque[memoryview] | None = None  # while the socket of a reader that listens is full
        self._granted: list[tuple[memoryview, Sequence[tuple[int, int]]]] = []  # by excerpt: its unit, and its spans
        self._sparse: dict[int, tuple[Copy, SparseUnit]] = {}  # by excerpt: what is read from disk as it is pulled

    @property
    def pinned_bytes(self) -> int:
        return sum(copy.nbytes for copy in self._pin.items)

    async def serve(self) -> None:
        self._server.connections += 1
        try:
            with contextlib.suppress(OSError, AuthError):
                f.configure(self._socket, _THREAD_PATIENCE_S, self._timeout_s)
                with anyio.fail_after(self._timeout_s):
                    await self._authenticate()
                await self._converse()
        except Exception:  # noqa: BLE001 - one peer must not stop the node
            _log.exception("a bulk request failed inside the engine")
        finally:
            self._server.connections -= 1
            self._loop.remove_reader(self._fd)
            f.hang_up(self._socket)
            self._let_go()

    async def _authenticate(self) -> None:
        from streamq.net.handshake import HELLO, OFFER_BYTES, Handshake  # cryptography loads only in a cluster

        async def move(data: bytes | bytearray, sending: bool) -> None:
            views = deque([memoryview(data)])
            while not pump(self._socket, views, sending, DONTWAIT):
                await self._ready(sending)

        handshake, proof = Handshake(b"holder", self._server.key, self._server.encrypt), bytes(SEAL_BYTES)
        await move(HELLO + handshake.offer, True)
        await move(answer := bytearray(OFFER_BYTES + SEAL_BYTES), False)
        try:
            theirs = bytes(answer[:OFFER_BYTES])
            self._records = handshake.finish(self._socket, theirs, bytes(answer[OFFER_BYTES:]))
            proof = handshake.proof(theirs)
        finally:
            await move(proof, True)

    async def _converse(self) -> None:
        try:
            while True:
                request = await self._receive()
                if isinstance(request, f.Pull):
                    await self._pull(request)
                elif isinstance(request, f.Push):
                    await self._push(request)
                elif isinstance(request, f.Open):
                    await self._open(request)
                elif isinstance(request, f.Listen):
                    return await self._listen(request.inbox)
                else:
                    self._let_go()
                    if request.confirm:
                        await self._send(f.Ready())
        except Garbled as error:
            _log.warning("hanging up on %s, which will try again, as %s", self.address, error)
            await self._send(f.Damage())
        except StreamqError as error:
            await self._send(p.Failure.of(0, error))

    async def _receive(self) -> f.Request:
        frame = self._records.receive_frame(p.MESSAGE_BYTES_MAX, DONTWAIT) if self._records.has_spare else None
        if frame is None:
            self._frame = self._loop.create_future()
            if not self._listening:
                self._listening = True
                self._loop.add_reader(self._fd, self._readable)
            frame = await self._frame
        try:
            request: f.Request = f.decode_request(frame)
        except (msgspec.DecodeError, RecursionError, ValueError) as error:
            raise ProtocolError(f"malformed bulk frame: {error}") from None
        return request

    def _readable(self) -> None:
        """It stays with the loop from one request to the next, unless bytes come while none is awaited."""
        if self._frame is None or self._frame.done():
            self._listening = False
            self._loop.remove_reader(self._fd)
            return
        try:
            if (frame := self._records.receive_frame(p.MESSAGE_BYTES_MAX, DONTWAIT)) is not None:
                self._frame.set_result(frame)
        except Exception as error:  # noqa: BLE001 - it is raised where the frame is awaited
            self._frame.set_exception(error)

    async def _open(self, request: f.Open) -> None:
        self._let_go()
        server, inventory = self._server, self._tiers.inventory
        if not is_sealed(server.grant_key, request.grant, request.seal):
            raise AuthError("this grant is not for this node, or is from before it rejoined")
        grant = _grant_in(request)
        try:
            copies = [inventory.by_id[excerpt.unit] for excerpt in grant.excerpts]
        except KeyError:
            raise SampleLost("a unit is no longer here") from None
        lender = server.lender if server.lender and server.lender.transport.spec.kind == request.fabric else None
        if not all(map(_is_at_hand, copies)):
            reached = await self._reach(copies, lender, grant)
        else:
            self._pin, server.reading[self] = inventory.pins.take(copies), time.monotonic()
            reached = [(copy, inventory.memory(copy)) for copy in copies]
        cuttings = _cut(reached, grant)
        most = f.INLINE_BYTES_MAX if lender is None else f.INLINE_ON_FABRIC_BYTES_MAX
        inline = request.inline and not grant.ranged and all(cuttings)
        inline = inline and sum([cutting.tensor_bytes for cutting in cuttings if cutting]) <= most
        if lender is not None and not (inline := inline and all(copy.tail is None for copy, _ in reached)):
            self._loan = Loan(lender, [copy for copy, _ in reached])
        opened, cells = _describe(reached, cuttings, inline)
        opened.lent = self._loan.terms if self._loan else None
        self._granted = [
            (memory, cutting.spans if cutting else [(0, len(memory))])
            for (_, memory), cutting in zip(reached, cuttings, strict=True)
        ]
        server.sent_bytes += sum(map(len, cells))
        await self._move(f.frame_with(opened, cells), True)
        if inline:
            self._let_go()

    async def _listen(self, inbox: bytes) -> None:
        """Until the reader hangs up, or says anything more."""
        inboxes = self._server.inboxes
        inboxes[inbox] = self
        try:
            self._post([memoryview(p.frame(f.Ready()))])
            await self._receive()
        finally:
            self._loop.remove_writer(self._fd)
            if inboxes.get(inbox) is self:
                del inboxes[inbox]

    def deliver(self, plan: p.Plan) -> None:
        """Nothing is pinned, so the bytes have been sent or copied when this returns."""
        grant, inventory = f.decode_grant(plan.holders[0].grant), self._tiers.inventory
        copies = inventory.find([excerpt.unit for excerpt in grant.excerpts])
        if self._backlog is None and all(map(_is_at_hand, copies)):
            with contextlib.suppress(Exception):  # the reader will hear of it when it asks again
                reached = [(copy, inventory.memory(copy)) for copy in copies]
                opened, cells = _describe(reached, _cut(reached, grant), True)
                if (nbytes := sum(map(len, cells))) <= f.INLINE_BYTES_MAX:
                    self._server.sent_bytes += nbytes
                    return self._post(f.frame_with(f.Delivery(plan, opened), cells))
        self._post([memoryview(p.frame(f.Delivery(p.Plan(plan.id, [], [], [], [], [], [], []), None)))])

    def _post(self, views: list[memoryview]) -> None:
        """With no views, it goes on with what is left."""
        was_blocked, self._backlog = self._backlog is not None, deque([*(self._backlog or ()), *views])
        with contextlib.suppress(OSError):  # which its reading will notice too
            if not self._records.send(self._backlog, DONTWAIT):
                if views:
                    self._backlog = deque([memoryview(b"".join(self._backlog))])
                return self._loop.add_writer(self._fd, self._post, [])
        self._backlog = None
        if was_blocked:
            self._loop.remove_writer(self._fd)

    async def _reach(self, units: list[Copy], lender: Lender | None, grant: f.Grant) -> list[tuple[Copy, memoryview]]:
        """Pin each excerpt's rows in host memory, but for tails that are on the fabric."""
        tiers, inventory, copies = self._tiers, self._tiers.inventory, dict.fromkeys(units)
        wanted = [(copy, excerpt.row, excerpt.count) for copy, excerpt in zip(units, grant.excerpts, strict=True)]
        with inventory.holds.take(copies):
            if on_cards := [copy for copy in copies if copy.tail is not None and not (lender and lender.pool_of(copy))]:
                await self._patiently(tiers.hbm.demote(on_cards))
            left = tiers.transfers.needs.by_block(copies if grant.ranged else ())
            try:
                served = tiers.transfers.needs.serve(wanted, left)
            except Replan:
                raise SampleLost("those rows are no longer here") from None
            self._pin, self._server.reading[self] = inventory.pin(chain(copies, *served)), time.monotonic()
        if all(copy.offset != NOWHERE for copy in copies):
            return [(copy, inventory.memory(copy)) for copy, _, _ in wanted]
        opened = await self._patiently(self._open_blocks(wanted, left, set(chain(*grant.fieldsets))))
        gathered = iter(await self._patiently(tiers.transfers.gather([x for x in served if x[0] not in left])))
        return [opened.get(copy) or next(gathered) for copy, _, _ in wanted]

    async def _open_blocks(
        self, wanted: list[tuple[Copy, int, int]], left: set[Copy], fields: set[str]
    ) -> dict[Copy, tuple[Copy, memoryview]]:
        """What stands for each copy that is `left` on disk. It has all that a head needs."""
        inventory, units = self._tiers.inventory, dict[Copy, tuple[SparseUnit, list[tuple[int, int]]]]()
        for index, (copy, row, count) in enumerate(wanted):
            if copy in left and (place := copy.disk) is not None:
                unit, runs = units.get(copy) or (SparseUnit(inventory.segment_of(place).path, place), [])
                runs.append((inventory.row_in(copy, row, count), count))
                units[copy], self._sparse[index] = (unit, runs), (copy, unit)
        for copy, (unit, runs) in units.items():
            await self._tiers.transfers.read_blocks(copy, unit, partial(unit.open, fields, runs))
        return {
            copy: (Copy(NO_ID, copy.rows, len(unit.memory), NOWHERE, unit.place.kept), unit.memory)
            for copy, (unit, _) in units.items()
        }

    async def _patiently(self, work: Awaitable[T]) -> T:
        """Tell the reader meanwhile that this node is alive."""
        timer: asyncio.TimerHandle

        def beat() -> None:
            nonlocal timer
            with contextlib.suppress(OSError):
                self._records.send(deque([memoryview(p.frame(f.Busy()))]), DONTWAIT)
            timer = self._loop.call_later(self._timeout_s / 4, beat)

        timer = self._loop.call_later(self._timeout_s / 4, beat)
        try:
            return await work
        finally:
            timer.cancel()

    async def _pull(self, request: f.Pull) -> None:
        views, unread = [], dict[tuple[Copy, SparseUnit], list[tuple[int, int]]]()
        for index, offset, nbytes in request.ranges:
            memory, spans = self._granted[index] if index < len(self._granted) else (memoryview(b""), ())
            if not any(start <= offset <= end - nbytes for start, end in spans):
                raise AuthError("that range was not granted to this reader")
            if offset + nbytes > len(memory) and self._loan is not None:
                await self._patiently(self._demote(self._loan))
                memory = self._granted[index][0]
            if index in self._sparse:
                unread.setdefault(self._sparse[index], []).append((offset, nbytes))
            views.append(memory[offset : offset + nbytes])
        if unread:
            await self._patiently(self._read_blocks(unread))
        self._server.sent_bytes += sum(map(len, views))
        await self._send(f.Ready(), views)

    async def _read_blocks(self, unread: dict[tuple[Copy, SparseUnit], list[tuple[int, int]]]) -> None:
        for (copy, unit), extents in unread.items():
            await self._tiers.transfers.read_blocks(copy, unit, partial(unit.read, extents))

    async def _demote(self, loan: Loan) -> None:
        for index, memory in (await loan.demote()).items():
            self._granted[index] = memory, self._granted[index][1]

    async def _push(self, request: f.Push) -> None:
        if (peer := self._server.writers.get(request.writer)) is None:
            raise AuthError("this writer is not connected to the catalog")
        with self._tiers.admission.filling(peer, request.offset, request.nbytes):
            memory = self._tiers.inventory.arena.memory[request.offset : request.offset + request.nbytes]
            await self._move([memory], False)
        self._server.received_bytes += request.nbytes
        await self._send(f.Ready())

    def _let_go(self) -> None:
        self._granted, self._sparse = [], {}
        self._server.reading.pop(self, None)
        if self._loan is not None:
            self._loan.end()
            self._loan = None
        self._pin.release()

    async def _send(self, message: p.Message, payload: Iterable[memoryview] = ()) -> None:
        await self._move([memoryview(p.frame(message)), *payload], True)

    async def _move(self, vectors: list[memoryview], sending: bool) -> None:
        views, large = deque(vectors), sum(map(len, vectors)) > _ON_THE_LOOP_BYTES_MAX
        move = self._records.send if sending else self._records.receive
        while not (
            await self._loop.run_in_executor(self._server.threads, move, views) if large else move(views, DONTWAIT)
        ):
            await self._ready(sending)

    async def _ready(self, sending: bool) -> None:
        self._listening &= sending
        await readiness.ready(self._socket, sending=sending)


def _is_at_hand(copy: Copy) -> bool:
    return copy.offset != NOWHERE and copy.tail is None and copy.kept is None


def _cut(reached: list[tuple[Copy, memoryview]], grant: f.Grant) -> list[Cutting | None]:
    """None for a unit that is taken as it is."""
    views, fieldsets, cuttings = dict[Copy, UnitView](), list(map(frozenset, grant.fieldsets)), list[Cutting | None]()
    for (copy, memory), excerpt in zip(reached, grant.excerpts, strict=True):
        view = views.get(copy) or views.setdefault(copy, UnitView(memory))
        row = excerpt.row if copy.kept is None else _row_among(copy.kept, excerpt.row, excerpt.count)
        cuttings.append(Cutting(view, fieldsets[excerpt.fieldset], row, excerpt.count) if excerpt.count else None)
        copy.was_read |= bool(excerpt.count)
    return cuttings


def _describe(
    reached: list[tuple[Copy, memoryview]], cuttings: list[Cutting | None], inline: bool
) -> tuple[f.Opened, list[memoryview]]:
    """The answer without its cells, and those."""
    layouts, heads, cells, end = dict[bytes, int](), list[f.Head](), list[memoryview](), 0
    for (copy, _), cutting in zip(reached, cuttings, strict=True):
        offset = None if copy.offset == NOWHERE else copy.offset
        if cutting is None:
            heads.append(f.Head(0, b"", end, end, copy.nbytes, offset, copy.kept))
        else:
            cells += (own := cutting.cells(inline))
            layout, start = layouts.setdefault(cutting.layout.encoded, len(layouts)), end
            heads.append(f.Head(layout, cutting.table, start, end := end + sum(map(len, own)), copy.nbytes, offset))
    return f.Opened(list(layouts), heads, inline), cells


def _grant_in(request: f.Open) -> f.Grant:
    try:
        grant = f.decode_grant(request.grant)
    except (msgspec.DecodeError, RecursionError, ValueError) as error:
        raise ProtocolError(f"malformed grant: {error}") from None
    if any(excerpt.count and excerpt.fieldset >= len(grant.fieldsets) for excerpt in grant.excerpts):
        raise ProtocolError("malformed grant: an excerpt has no fields")
    return grant


def _row_among(kept: list[int], row: int, count: int) -> int:
    """A grant can outlive its lease, and then its rows may have been cut out."""
    first = bisect_left(kept, row)
    if count and kept[first + count - 1 : first + count] != [row + count - 1]:
        raise SampleLost("those rows are no longer here")
    return first
