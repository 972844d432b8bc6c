"""Another node's memory to a buffer here, from all the holders at once, with no copy on the way but the kernel's."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from streamq.devices import open_device
from streamq.net.bulk import Visit
from streamq.paths.driver import Copy, Offer, Route, Target
from streamq.paths.h2d import stage
from streamq.paths.lanes import Lanes
from streamq.paths.shm import gather

_BYTES_PER_S = 2e9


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
    """Carry out copies into host memory, with one request to each holder."""
    near: list[Copy] = []
    far: dict[Visit, list[tuple[int, int, memoryview]]] = {}
    for copy in copies:
        source, offset, at, nbytes = copy
        if (remote := source.remote) is None:
            near.append(copy)
        else:
            far.setdefault(remote.visit, []).append((remote.excerpt, offset, memory[at : at + nbytes]))
    gather(near, memory)
    if far:
        next(iter(far)).wires.each([partial(visit.pull, ranges) for visit, ranges in far.items()])
