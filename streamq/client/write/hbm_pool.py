"""A producer's pool of HBM, and the thread that serves it while the producer is busy."""

from __future__ import annotations

import contextlib
import logging
import os
import threading

import torch

from streamq.client.connection.link import Endpoint, Link
from streamq.devices import export_block
from streamq.errors import DeviceError, StreamqError
from streamq.net.fabric import ASCEND_ALIGN, Spec, Transport, reaches
from streamq.paths.collective import Sender
from streamq.paths.d2h import download
from streamq.paths.lanes import Lane, Lanes
from streamq.paths.peers import Beacon
from streamq.protocol import messages as p
from streamq.protocol.calls import Pending
from streamq.sizes import round_up
from streamq.threads import spawn
from streamq.tiers.allocator import Extents

_log = logging.getLogger(__name__)
_COMPLAIN_AFTER_S = 30.0


class HbmPool:
    """One block, so that a reader maps it once. Made in a worker thread."""

    def __init__(self, endpoint: Endpoint, lanes: Lanes, lane: Lane, nbytes: int, fabric: Spec | None) -> None:
        self.device = device = lane.device
        align = ASCEND_ALIGN if fabric and fabric.kind == "ascend" else 1
        self.block: torch.Tensor = device.allocate(round_up(nbytes, align), lane.stream, align)
        lane.drain()
        try:
            handle = export_block(device, self.block, lane.stream)
        except DeviceError as error:
            _log.info("readers will not use device IPC: %s", error)
            handle = None
        self._lanes = lanes
        self._free = Extents()
        self._free.add(0, nbytes)
        self._lock = threading.Lock()
        self._sender = Sender(lanes, device, self.block)
        self._link = Link(endpoint)
        self.engine = self._link.welcome.engine
        self._beacon = Beacon()
        self.name = self._beacon.name
        self._pending = Pending()
        self._offered = threading.Event()
        self._serving = True
        self._error: StreamqError | None = None
        self._transport = None if fabric is None else self._expose(fabric)
        exposed = None if self._transport is None else p.Fabric(self._transport.peer, self.block.data_ptr())
        kind, card = device.vendor.kind, device.identity
        id = self._pending.add(self._on_offered)
        self._link.send(p.OfferPool(id, self.name, kind, card, nbytes, handle, exposed, os.getpid()))
        self._thread = spawn("hbm", self._serve)
        self._offered.wait()

    @property
    def alive(self) -> bool:
        return self._link.is_open

    def take(self, nbytes: int) -> int | None:
        with self._lock:
            return self._free.take(nbytes)

    def give_back(self, offset: int, nbytes: int) -> None:
        with self._lock:
            self._free.add(offset, offset + nbytes)

    def close(self) -> None:
        """Blocking. The engine demotes what is here first; if it cannot, this says why, and those samples are lost."""
        self._link.send(p.Evacuate(self._pending.add(self._stop)))
        self._thread.join(_COMPLAIN_AFTER_S)
        if self._thread.is_alive():  # a copy that never ends fails the card, which ends this wait too
            why = "DRAM may be full, or its card may be hung"
            _log.warning("closing has waited %g s for this client's samples to leave HBM: %s", _COMPLAIN_AFTER_S, why)
            self._thread.join()
        self._sender.close()
        if self._transport is not None:  # first, or a remote reader could read the memory after it is reused
            self._transport.close()
        if self.device.failure is not None:
            self.device.keep(self.block)
        del self.block, self._sender
        if self._error is not None:
            raise self._error

    def _expose(self, spec: Spec) -> Transport | None:
        """Put the block on the fabric that this host's node is on."""
        network, kind = self._link.welcome.network, self.device.vendor.kind
        if network is None or network.fabric is None or network.fabric[0] != spec.kind:
            return None
        why = f"this Mooncake cannot address {kind} memory"
        try:
            if reaches(spec, kind):
                transport = Transport(spec, network.fabric[1], network.timeout_s)
                if transport.register(self.block.data_ptr(), self.block.nbytes):
                    return transport
                transport.close()
                why = "the block cannot be registered"
        except StreamqError as error:
            why = str(error)
        _log.warning("other nodes will read this client's HBM through DRAM, as %s", why)
        return None

    def _serve(self) -> None:
        link = self._link
        # An error means that the node has gone, and with it its use for the pool. One that is paused still needs it.
        with contextlib.closing(link), contextlib.closing(self._beacon), contextlib.suppress(StreamqError):
            while self._serving:
                for notice in link.receive() if link.poll(waiting=bool(self._pending.waiting)) else ():
                    self._handle(notice)
        self._offered.set()

    def _on_offered(self, _: object, error: StreamqError | None) -> None:
        self._offered.set() if error is None else self._stop(None, error)

    def _stop(self, _: object, error: StreamqError | None) -> None:
        self._serving, self._error = False, error

    def _handle(self, notice: p.Notice) -> None:
        if isinstance(notice, p.Vacated):
            self.give_back(notice.offset, notice.nbytes)
        elif isinstance(notice, p.CopyOut):
            self._link.send(p.CopiedOut(notice.job, self._copy_out(notice)))
        elif isinstance(notice, p.SendRanges):
            self._sender.send(notice.link, notice.ranges)
        elif isinstance(notice, p.Reply | p.Failure):
            self._pending.answered(notice)

    def _copy_out(self, job: p.CopyOut) -> str | None:
        arena, to = self._link.arena, job.to
        try:
            with self._lanes.use(self.device) as lane:
                tail = self.block[job.offset : job.offset + to.nbytes]
                download(self._lanes, lane, tail, arena.writable[to.offset : to.offset + to.nbytes], arena.pages(to))
        except (StreamqError, RuntimeError) as error:
            return str(error)
        return None
