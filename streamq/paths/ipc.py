"""A producer's HBM to a consumer's, within a host: the consumer maps the pool and copies from it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from streamq.devices import SharedBlock, import_block, open_device
from streamq.errors import DeviceError
from streamq.paths.driver import Copy, Offer, Route, Target
from streamq.paths.lanes import Lanes, tensor_of, windows
from streamq.paths.peers import Peers, by_pool, owner_is_alive

_BYTES_PER_S = {"card": 500e9, "host": 100e9}


class DeviceIpcPath:
    def __init__(self, lanes: Lanes) -> None:
        self._lanes = lanes
        self.peers: Peers[SharedBlock] = Peers(SharedBlock.close)

    def offer(self, route: Route) -> Offer:
        if route.tier != "hbm" or route.device.type == "cpu":
            return Offer(None, "it moves HBM to a card")
        where = "the buffer's own card" if route.distance == "card" else "another card of this host"
        return Offer(route.nbytes / _BYTES_PER_S[route.distance], f"the units are on {where}")

    def move(self, copies: Sequence[Copy], target: Target) -> None:
        device = open_device(target.device)
        for pool, ranges in by_pool(copies):
            if pool.handle is None or owner_is_alive(pool.id) is None:
                raise DeviceError("the producer cannot export its memory, or is in another PID namespace")
            with (
                self._lanes.use(device) as lane,
                self.peers.use(pool.id, device, partial(import_block, device, pool.handle, lane.stream)) as block,
            ):
                try:
                    if block.tensor.device == target.device:
                        lane.scatter(tensor_of(target), block.tensor, ranges)
                    else:
                        source = open_device(block.tensor.device)
                        with self._lanes.use(source) as far, source.on(far.stream):  # such a copy fences both cards
                            lane.pull(target._replace(exclusive=False), block.tensor, windows(ranges))
                        device.bind()
                finally:
                    lane.drain()

    def close(self) -> None:
        self.peers.close()
