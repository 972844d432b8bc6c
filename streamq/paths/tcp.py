"""Another node's memory to a buffer here, from all the holders at once."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import partial

from streamq.devices import open_device
from streamq.net.bulk import OpenGrant
from streamq.paths.driver import Copy, Offer, Route, Target
from streamq.paths.h2d import stage
from streamq.paths.lanes import Lanes
from streamq.paths.shm import gather
from streamq.sizes import KiB, MiB

_BYTES_PER_S = 2e9
_STREAMS = min(4, len(os.sched_getaffinity(0)))
_STRIPE_BYTES_MIN = 2 * MiB
_STRIPE_BYTES_PER_HEAD = 256 * KiB  # a further connection is sent all the heads again, so it must carry enough

Range = tuple[int, int, memoryview]


class TcpPath:
    def __init__(self, lanes: Lanes) -> None:
        self._lanes = lanes

    def offer(self, route: Route) -> Offer:
        if route.distance != "network":
            return Offer(None, "it moves bytes between hosts")
        return Offer(route.nbytes / _BYTES_PER_S, "the units are on another node")

    def move(self, copies: Sequence[Copy], target: Target) -> str | None:
        if target.tensor is None:
            receive(copies, target.memory)
            return None
        with self._lanes.use(open_device(target.device)) as lane:
            stage(lane, copies, target, receive)
        return "through pinned staging"


def receive(copies: Sequence[Copy], memory: memoryview) -> None:
    """Carry out copies into host memory, from all the holders at once."""
    near: list[Copy] = []
    far: dict[OpenGrant, list[Range]] = {}
    for copy in copies:
        source, offset, at, nbytes = copy
        if (remote := source.remote) is None:
            near.append(copy)
        else:
            far.setdefault(remote.grant, []).append((remote.excerpt, offset, memory[at : at + nbytes]))
    gather(near, memory)
    if far:
        next(iter(far)).bulk.each(
            [
                partial(grant.pull_beside if index else grant.pull, stripe)
                for grant, ranges in far.items()
                for index, stripe in enumerate(_stripes(grant, ranges, _STREAMS // len(far)))
            ]
        )


def _stripes(grant: OpenGrant, ranges: list[Range], most: int) -> list[list[Range]]:
    """One connection moves no more than one core can copy, so a large read is cut into equal parts for several."""
    heads, nbytes = grant.opened.heads, sum([len(view) for _, _, view in ranges])
    count = min(most, nbytes // max(_STRIPE_BYTES_MIN, _STRIPE_BYTES_PER_HEAD * len(heads)))
    if count < 2 or grant.opened.lent is not None or any(head.offset is None for head in heads):
        return [ranges]
    stripes, share, room = list[list[Range]](), -(-nbytes // count), 0
    for excerpt, offset, view in ranges:
        while view:
            if not room:
                stripes.append([])
                room = share
            stripes[-1].append((excerpt, offset, part := view[:room]))
            offset, view, room = offset + len(part), view[room:], room - len(part)
    return stripes
