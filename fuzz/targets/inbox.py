"""Bulk frames, at a client's inbox: what a holder sends unasked while a get waits, over a socket pair.

An input is as for `bulk_answers`. A delivery's bytes land by the seed's own plan.
"""

import asyncio
import socket
from collections import deque
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import msgspec

from fuzz.judging import refusable
from fuzz.mutating import items
from fuzz.targets.bulk_answers import Paired, framed, opened_of, remote_plan
from fuzz.targets.bulk_records import records_on
from fuzz.targets.samples import NETWORK, read, units
from streamq.client.connection.inbox import Inbox
from streamq.errors import Replan
from streamq.net import frames as f
from streamq.net.bulk import BulkPool, OpenGrant, address_of
from streamq.protocol import messages as p
from streamq.protocol.calls import Pending
from streamq.protocol.polling import Poller


def seeds() -> Iterator[bytes]:
    declined = f.Delivery(p.Plan(2, [], [], [], [], [], [], []), None)  # of a get that nobody waits for
    for number, unit in enumerate(units()):
        yield msgspec.msgpack.encode([number, declined, f.Delivery(remote_plan(number), opened_of(unit, True))])


def run(data: bytes) -> bool:
    script = items(data)
    plan = remote_plan(script[0][0] if script else 0)
    with closing(BulkPool()) as pool:
        delivery = asyncio.run(_receive(pool, plan.holders[0], b"".join(map(framed, script[1:])) if script else data))
        if delivery is not None and delivery.opened is not None:
            with refusable():
                grant = OpenGrant.delivered(pool, NETWORK, plan.holders[0], delivery.opened)
                read(plan, memoryview(b""), grants={0: grant})
                return True
    return False


async def _receive(pool: BulkPool, holder: p.Holder, frames: bytes) -> f.Delivery | None:
    """The get must be answered once, and the connection closed, by the time that the holder has hung up."""
    ours, theirs = socket.socketpair()
    answers: list[tuple[Any, Exception | None]] = []
    inbox, get = Inbox(pending := Pending(), Poller(), lambda _: None), p.Get(0, "s", [], None)
    with ours, theirs:
        pool.give_back(Paired(theirs, address_of(NETWORK, holder), b"", 1.0, True))
        inbox.open(pool, NETWORK, holder)
        (records := records_on(ours)).send(deque([memoryview(p.frame(f.Ready()))]))
        while not inbox._nodes:
            await asyncio.sleep(0)
        inbox.offer(get)
        get.id = pending.add(lambda value, error: answers.append((value, error)))
        records.send(deque([memoryview(frames)]))
        ours.shutdown(socket.SHUT_WR)
        while theirs.fileno() >= 0:
            await asyncio.sleep(0)
    ((delivery, error),) = answers
    assert isinstance(error, Replan) or delivery.plan.id == get.id
    return None if error else delivery
