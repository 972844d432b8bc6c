"""A producer's HBM to a consumer's by `torch.distributed` send and receive, where IPC cannot reach.

A link carries data one way only, from an owner to a reader, in the order that the reader asked, and each has its own
thread at the sending end. So two peers that read from each other share no queue on which they could deadlock. On NPUs,
where links may share a stream, they also take turns.
"""

from __future__ import annotations

import contextlib
import logging
import os
import queue
import secrets
import tempfile
import threading
from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from pathlib import Path

import torch

from streamq.devices import Device, open_device
from streamq.devices.collective import Link, obstacle
from streamq.errors import DeviceError, StreamqError
from streamq.paths.driver import Copy, Declined, Offer, Pool, Route, Target
from streamq.paths.lanes import Lanes, Range, tensor_of
from streamq.paths.peers import Peers, by_pool, owner_is_alive
from streamq.sizes import MiB
from streamq.threads import spawn, thread_pool

_log = logging.getLogger(__name__)
_BYTES_PER_S = 50e9
_LATENCY_S = 0.0005
_TRANSFER_BYTES_MAX = 64 * MiB
_LINKS_AT_ONCE = 4
_PROBE_S = 0.5
_MEETING_PLACE = "streamq-links-"


def _meeting_place() -> str:
    """It is never removed: a `FileStore` whose directory has gone blocks, even in its destructor, and then aborts."""
    path = os.path.join(tempfile.gettempdir(), f"{_MEETING_PLACE}{os.geteuid()}")
    os.makedirs(path, 0o700, exist_ok=True)
    if (status := os.lstat(path)).st_uid != os.geteuid() or status.st_mode & 0o077:
        raise DeviceError(f"{path} must be a directory that is private to this user: remove it, or set TMPDIR")
    return path


class _Inbound:
    """The reader's end. It is joined on its first transfer, as the owner hears of it only then."""

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.name = os.path.join(_meeting_place(), secrets.token_hex(16))
        self.link: Link | None = None

    def close(self) -> None:
        self.pool.ask(self.name, [])
        if self.link is not None:
            self.link.abort()
        Path(self.name).unlink(missing_ok=True)


def _transfers(ranges: Sequence[Range]) -> list[list[Range]]:
    transfers: list[list[Range]] = [[]]
    room = _TRANSFER_BYTES_MAX
    for offset, at, nbytes in ranges:
        while nbytes:
            if not room:
                transfers.append([])
                room = _TRANSFER_BYTES_MAX
            step = min(nbytes, room)
            transfers[-1].append((offset, at, step))
            offset, at, nbytes, room = offset + step, at + step, nbytes - step, room - step
    return transfers


class CollectivePath:
    def __init__(self, lanes: Lanes) -> None:
        self._lanes = lanes
        self.peers: Peers[_Inbound] = Peers(_Inbound.close)

    def offer(self, route: Route) -> Offer:
        if route.tier != "hbm" or route.device.type == "cpu" or route.distance == "card":
            return Offer(None, "it moves HBM to another card")
        return Offer(_LATENCY_S + route.nbytes / _BYTES_PER_S, "the units are on another card")

    def move(self, copies: Sequence[Copy], target: Target) -> None:
        if why_not := obstacle(open_device(target.device)):
            raise Declined(why_not)
        work = [(pool, transfer) for pool, ranges in by_pool(copies) for transfer in _transfers(ranges)]
        with thread_pool("receive", min(len(work), _LINKS_AT_ONCE)) as threads:
            for result in [threads.submit(self._receive, target, *item) for item in work]:
                result.result()

    def close(self) -> None:
        self.peers.close()

    def _receive(self, target: Target, pool: Pool, ranges: list[Range]) -> None:
        device = open_device(target.device)
        starts = list(accumulate((nbytes for _, _, nbytes in ranges), initial=0))
        with self._lanes.use(device) as lane, self.peers.use(pool.id, device, partial(_Inbound, pool)) as inbound:
            scratch, inbound.pool = lane.scratch(starts.pop()), pool
            pool.ask(inbound.name, [(offset, nbytes) for offset, _, nbytes in ranges])
            inbound.link = inbound.link or Link(
                inbound.name, 1, device, wanted=lambda: owner_is_alive(pool.id) is not False
            )
            with lane.lending_scratch():
                inbound.link.recv(scratch, after=device.record(lane.stream))
            packed = [(start, at, nbytes) for start, (_, at, nbytes) in zip(starts, ranges, strict=True)]
            lane.scatter(tensor_of(target), scratch, packed)


class _Outbound:
    def __init__(self) -> None:
        self.requests: queue.SimpleQueue[list[tuple[int, int]]] = queue.SimpleQueue()
        self.link: Link | None = None
        self.wanted = True

    def next_request(self, link: Link) -> list[tuple[int, int]]:
        while self.wanted:
            with contextlib.suppress(queue.Empty):
                return self.requests.get(timeout=_PROBE_S)
            if link.peer_has_gone():
                break
        return []

    def give_up(self) -> None:
        self.wanted = False
        self.requests.put([])
        if self.link is not None:
            self.link.abort()


class Sender:
    """The owner's end of every link that reads its pool."""

    def __init__(self, lanes: Lanes, device: Device, block: torch.Tensor) -> None:
        self._lanes = lanes
        self._device = device
        self._block = block
        self._lock = threading.Lock()
        self._links: dict[str, tuple[_Outbound, threading.Thread]] = {}

    def send(self, name: str, ranges: list[tuple[int, int]]) -> None:
        """Returns at once. No ranges means that the reader has closed the link."""
        with self._lock:
            if name not in self._links and ranges:
                end = _Outbound()
                self._links[name] = end, spawn("send", self._serve, name, end)
            if name in self._links:
                end = self._links[name][0]
                end.wanted = end.wanted and bool(ranges)
                end.requests.put(ranges)

    def close(self) -> None:
        """A reader that is still in a transfer gets an error."""
        with self._lock:
            links = list(self._links.values())
        for end, thread in links:
            end.give_up()
            thread.join()

    def _serve(self, name: str, end: _Outbound) -> None:
        device = self._device
        try:
            device.bind(own_thread=True)
            end.link = link = Link(name, 0, device, wanted=lambda: end.wanted)
            while ranges := end.next_request(link):
                starts = list(accumulate((nbytes for _, nbytes in ranges), initial=0))
                with self._lanes.use(device) as lane:
                    scratch = lane.scratch(starts.pop())
                    packed = [(offset, at, nbytes) for (offset, nbytes), at in zip(ranges, starts, strict=True)]
                    lane.scatter(scratch, self._block, packed)
                    link.send(scratch, after=device.record(lane.stream))
        except (StreamqError, RuntimeError) as error:
            if end.wanted:
                _log.warning("dropped a link to a reader of this process's HBM: %s", str(error))
        finally:
            end.give_up()
            if Path(name).parent.name.startswith(_MEETING_PLACE):
                Path(name).unlink(missing_ok=True)
            with self._lock:
                del self._links[name]
