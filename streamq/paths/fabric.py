"""Another node's arena, or the HBM of a producer there, straight into a buffer here, by Mooncake Transfer Engine."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from functools import partial
from operator import itemgetter
from typing import NamedTuple

import torch

from streamq.address import route_to
from streamq.devices import open_device
from streamq.errors import PathError
from streamq.net import fabric
from streamq.net.bulk import OpenGrant
from streamq.net.fabric import Entry, Spec, Transport
from streamq.net.frames import Lent
from streamq.paths.driver import Copy, Declined, Offer, Remote, Route, Target
from streamq.paths.h2d import blocks, stage
from streamq.paths.lanes import Lane, Lanes, tensor_of
from streamq.paths.receivers import Receiver, Receivers
from streamq.paths.tcp import TcpPath
from streamq.sizes import MiB, format_size
from streamq.tiers.pages import address_of
from streamq.units.format import ALIGN

_BYTES_PER_S = 10e9
_DOCK_BYTES = 32 * MiB


class Piece(NamedTuple):
    """A range within one `region` that `peer` has registered, and its offset in the target."""

    peer: str
    region: int
    address: int
    at: int
    nbytes: int


class FabricPath:
    def __init__(self, lanes: Lanes, spec: Spec) -> None:
        fabric.check(spec)
        self._spec = spec
        self._lanes = lanes
        self._tcp = TcpPath(lanes)
        self._receivers = Receivers()

    def offer(self, route: Route) -> Offer:
        if route.distance != "network":
            return Offer(None, "it moves bytes between hosts")
        return Offer(route.nbytes / _BYTES_PER_S, "the units are on another node")

    def move(self, copies: Sequence[Copy], target: Target) -> str:
        if self._spec.kind == "ascend" and target.tensor is None:
            raise Declined("Ascend's fabric ends at a card")
        lent, rest, pieces, why, unlent_bytes = list[Copy](), list[Copy](), list[Piece](), "", 0
        for copy in copies:
            if (remote := copy[0].remote) is not None and (found := locate(remote, *copy[1:])):
                lent.append(copy)
                pieces += found
                continue
            rest.append(copy)
            if remote is not None:
                why, unlent_bytes = self._refusal(remote.grant), unlent_bytes + copy[3]
        if not lent:
            raise Declined(why or "the bytes came with their description, as they are few")
        grants = list(dict.fromkeys(source.remote.grant for source, *_ in lent if source.remote is not None))
        how = self._land(lent, pieces, target, grants[0])
        if rest:  # second, since the first step may write between its copies
            self._tcp.move(rest, target._replace(exclusive=False))
        # A holder that lost this reader may have reused the memory, and the fabric would not notice. So ask each one.
        grants[0].bulk.each([partial(grant.close, confirm=True) for grant in grants])
        arenas = {grant.opened.lent.arena.peer for grant in grants if grant.opened.lent}
        origins = sorted({"the arena" if piece.peer in arenas else "a producer's HBM" for piece in pieces})
        others = f"; {format_size(unlent_bytes)} by tcp, as {why}" if why else ""
        return f"by Mooncake's {self._spec.kind} transport, from {' and '.join(origins)} {how}{others}"

    def close(self) -> None:
        self._receivers.close()

    def _refusal(self, grant: OpenGrant) -> str:
        terms = grant.opened.lent
        return f"node {grant.holder.name!r} {terms.refusal if terms else f'is not on the {self._spec.kind} fabric'}"

    def _land(self, copies: list[Copy], pieces: list[Piece], target: Target, grant: OpenGrant) -> str:
        card = None if target.tensor is None else open_device(target.device)
        if card is not None:
            card.bind()

        def start() -> Transport:
            return Transport(self._spec, route_to(f"tcp://{pieces[0].peer}"), grant.network.timeout_s)

        def read(receiver: Receiver, some: Iterable[Piece], base: int, padded: bool) -> None:
            reads = coalesce(some, base, padded).items()
            grant.bulk.each([partial(receiver.transport.read, peer, entries) for peer, entries in reads])

        if card is not None and self._spec.kind == "ascend":
            with self._lanes.use(card) as lane, self._receivers.use(target.device, start) as receiver, receiver.docking:
                dock = _dock(receiver, lane)
                for first, part in blocks(copies, _DOCK_BYTES):
                    read(receiver, _pieces(part), dock.data_ptr(), True)
                    spans = [(0, part[-1][2] + part[-1][3])] if target.exclusive else [copy[2:] for copy in part]
                    try:
                        lane.scatter(tensor_of(target), dock, [(at, first + at, nbytes) for at, nbytes in spans])
                    finally:
                        lane.drain()
            return "through a registered block on the card"

        with self._receivers.use(target.device, start) as receiver:
            if card is None or fabric.reaches(self._spec, card.vendor.kind):
                owner, start_address, nbytes, base = _allocation(target)
                with receiver.registered(owner, start_address, nbytes) as is_registered:
                    if is_registered:
                        read(receiver, pieces, base, target.exclusive)
                        return "straight into the buffer"
                why = "the buffer cannot be registered"
            else:
                why = f"this Mooncake cannot address {card.vendor.kind} memory"
        if card is None:
            raise Declined(why)

        with self._lanes.use(card) as lane:

            def fill(part: Sequence[Copy], block: memoryview) -> None:
                with (
                    self._receivers.use(target.device, start) as receiver,
                    receiver.registered(lane, address_of(block), len(block)) as is_registered,
                ):
                    if not is_registered:
                        raise PathError(f"{why}, nor can pinned staging be registered")
                    read(receiver, _pieces(part), address_of(block), False)

            stage(lane, copies, target, fill)
        return f"through pinned staging, as {why}"


def _dock(receiver: Receiver, lane: Lane) -> torch.Tensor:
    """HIXL reaches only memory that was registered before it connected. Slots come and go, so reads land here first."""
    if receiver.dock is None:
        dock = lane.device.allocate(_DOCK_BYTES, lane.stream, fabric.ASCEND_ALIGN)
        lane.drain()
        if not receiver.transport.register(dock.data_ptr(), _DOCK_BYTES):
            raise PathError("HIXL cannot register memory of the card: its reason is on standard error")
        receiver.dock = dock
    return receiver.dock


def _pieces(copies: Sequence[Copy]) -> list[Piece]:
    return [piece for source, *span in copies if source.remote for piece in locate(source.remote, *span)]


def _allocation(target: Target) -> tuple[object, int, int, int]:
    """What keeps the target's memory alive, that thing's address and length, and the target's address.

    A recycled block of host memory is a new view for each batch, and is registered once for them all.
    """
    if target.tensor is not None:
        return target.tensor, target.tensor.data_ptr(), target.tensor.nbytes, target.tensor.data_ptr()
    whole = memoryview(target.memory.obj)
    return target.memory.obj, address_of(whole), whole.nbytes, address_of(target.memory)


def locate(remote: Remote, offset: int, at: int, nbytes: int) -> list[Piece]:
    """A copy as pieces of registered regions, or none if some of it is not on the fabric."""
    terms, head = remote.grant.opened.lent, remote.grant.opened.heads[remote.excerpt]
    if terms is None:
        return []
    if offset >= head.nbytes:
        tail = terms.tails[remote.excerpt]
        return [Piece(tail.peer, 0, tail.address + offset - head.nbytes, at, nbytes)]
    return [] if head.offset is None else _cut(terms, head.offset + offset, at, nbytes)


def _cut(terms: Lent, start: int, at: int, nbytes: int) -> list[Piece]:
    arena, regions = terms.arena, terms.regions
    pieces, index = [], bisect_right(regions, start, key=itemgetter(1))
    while nbytes:
        if index == len(regions) or regions[index][0] > start:
            return []
        step = min(nbytes, regions[index][1] - start)
        pieces.append(Piece(arena.peer, regions[index][0], arena.address + start, at, step))
        start, at, nbytes, index = start + step, at + step, nbytes - step, index + 1
    return pieces


def coalesce(pieces: Iterable[Piece], base: int, padded: bool) -> dict[str, list[Entry]]:
    """By peer, the fewest entries for pieces in target order.

    Neighbours that lie alike at both ends merge; if `padded`, also across what may be a column's padding.
    """
    entries: dict[str, list[Entry]] = {}
    last: Piece | None = None
    for piece in pieces:
        peer, region, address, at, nbytes = piece
        if (
            last is not None
            and (peer, region, address - at) == (last.peer, last.region, last.address - last.at)
            and at - last.at - last.nbytes < (ALIGN if padded else 1)
        ):
            local, remote, _ = entries[peer][-1]
            entries[peer][-1] = local, remote, address + nbytes - remote
        else:
            entries.setdefault(peer, []).append((base + at, address, nbytes))
        last = piece
    return entries
