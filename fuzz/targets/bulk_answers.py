"""Bulk frames, at the reader: a holder's answers to a real read, over a socket pair.

An input is the number of the seed that the plan is for, and then frames. An item that is bytes is sent bare.
"""

import contextlib
import socket
from collections.abc import Iterator
from functools import partial
from unittest import mock

import msgspec

from fuzz.judging import refusable
from fuzz.mutating import MALFORMED, items
from fuzz.targets.bulk_records import records_on, send_in_records
from fuzz.targets.samples import ROWS, plan_for, read, units
from streamq.net import bulk
from streamq.net import frames as f
from streamq.net.excerpts import Cutting
from streamq.net.records import LENGTH
from streamq.protocol import messages as p
from streamq.units.format import UnitView


def seeds() -> Iterator[bytes]:
    for number, unit in enumerate(units()):
        for inline in (True, False):
            pulled = bytes(_cutting(unit).tensor_bytes)
            yield msgspec.msgpack.encode([number, f.Busy(), opened_of(unit, inline), f.Ready(), pulled])


def opened_of(unit: bytes, inline: bool) -> f.Opened:
    cells = memoryview(b"".join((cutting := _cutting(unit)).cells(inline)))
    head = f.Head(0, cutting.table, 0, len(cells), len(unit), 0)
    return f.Opened([cutting.layout.encoded], [head], inline, None, cells)


def remote_plan(seed: int) -> p.Plan:
    holder = p.Holder(1, "holder", "nowhere", 0, b"", b"")
    return msgspec.structs.replace(plan_for(seed, p.AtNode(0, 0)), holders=[holder])


def _cutting(unit: bytes) -> Cutting:
    return Cutting(view := UnitView(memoryview(unit)), frozenset(view.layout.values), 0, ROWS)


def run(data: bytes) -> bool:
    script = items(data)
    plan = remote_plan(script[0][0] if script else 0)
    ours, theirs = socket.socketpair()
    with ours, theirs, mock.patch.object(bulk, "BulkConnection", partial(Paired, theirs)), refusable():
        send_in_records(ours, b"".join(map(framed, script[1:])) if script else data)
        ours.shutdown(socket.SHUT_WR)
        read(plan, memoryview(b""))
        return True
    return False


def framed(item: bytes) -> bytes:
    with contextlib.suppress(*MALFORMED):
        return msgspec.msgpack.decode(item, type=bytes)
    return LENGTH.pack(len(item)) + item


class Paired(bulk.BulkConnection):
    """A connection that is past its handshake."""

    def __init__(self, sock: socket.socket, address: bulk.Address, key: bytes, timeout_s: float, _: bool) -> None:
        self.socket, self.address, self.timeout_s, self.records = sock, address, timeout_s, records_on(sock)
