"""A two-rank link over `torch.distributed` backends, outside every process group."""

from __future__ import annotations

import contextlib
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch
from torch._C._distributed_c10d import FileStore, PrefixStore, ProcessGroupGloo, Store

from streamq.deadlines import Deadline
from streamq.devices import verified
from streamq.devices.device import Device, Event
from streamq.errors import DeviceError, StreamqError, Timeout

_HEADER, _PAYLOAD, _TURN, _NEVER_SENT = range(4)  # gloo tags
_SEND, _RECV = 1, -1
_POLL_S = 0.0002
_PROBE_S = 0.5
_NO_TIMEOUT = timedelta(days=30)
_environment = threading.Lock()
_overrides: dict[str, tuple[int, str | None]] = {}  # of each variable: how many blocks are open, and its own value


def obstacle(device: Device) -> str | None:
    """Why this process must make no link on `device`."""
    vendor = device.vendor
    if not vendor.aborts_transfers and not verified.has_passed(vendor):
        return f"{vendor.backend_name} links are off until `streamq doctor --verify` has passed them on this machine"
    return vendor.backend_obstacle()


class Link:
    """Moves flat uint8 tensors between two processes: by HCCL or NCCL between two cards, by gloo without `device`.

    Both ends give the same fresh `rendezvous`, a file path, and ranks 0 and 1. Every call blocks, so make it in a
    worker thread, one at a time; only `abort` may come from another. A failed transfer closes the link.
    The wait for the peer to join ends early once `wanted()` is false.

    Gloo, listening on loopback, also carries a header before each transfer. The backends hang or end the process when
    the two ends disagree on direction or length, and the header turns that into an error.
    """

    def __init__(
        self,
        rendezvous: str | os.PathLike[str],
        rank: int,
        device: Device | None = None,
        *,
        timeout_s: float = 30.0,
        wanted: Callable[[], bool] = lambda: True,
    ) -> None:
        if rank not in (0, 1):
            raise DeviceError(f"a link has ranks 0 and 1, not {rank}")
        self.device = device
        self._peer = 1 - rank
        self._wanted = wanted
        self._closed = threading.Event()
        self._busy = threading.Lock()
        self._gloo: Any = None
        self._cards: Any = None
        self._in_flight = False  # on the card
        self._state = threading.Lock()
        self._unused = torch.empty(1, device="cpu")
        with self._failing("the peer to join", timeout_s):
            store = FileStore(os.fspath(rendezvous), 2)
            store.set_timeout(timedelta(seconds=timeout_s))
            name = self._meet(store, rank, timeout_s)
            self._gloo = _gloo(PrefixStore("gloo", store), rank, timeout_s)
            if device is not None:
                self._stream = device.stream()
                self._cards = _card_backend(device, PrefixStore("cards", store), rank, name)

    @property
    def closed(self) -> bool:
        return self._closed.is_set()

    def send(self, tensor: torch.Tensor, *, after: Event | None = None, timeout_s: float = 30.0) -> None:
        """Send `tensor` once the event `after` is done. On return it may be changed."""
        self._transfer(_SEND, tensor, after, timeout_s)

    def recv(self, tensor: torch.Tensor, *, after: Event | None = None, timeout_s: float = 30.0) -> None:
        """Fill `tensor`, of the sender's length, once the event `after` is done. On return any stream may read it."""
        self._transfer(_RECV, tensor, after, timeout_s)

    def peer_has_gone(self) -> bool:
        """The cards' backends cannot tell, but gloo refuses a new receive."""
        try:
            self._post(self._gloo, _RECV, self._unused, _NEVER_SENT)
        except (AttributeError, RuntimeError):
            return True
        return False

    def abort(self) -> None:
        """Close the link. A call in progress fails, at either end."""
        self._closed.set()
        with self._state:
            gloo, self._gloo = self._gloo, None
            cards, self._cards = self._cards, None
            in_flight = self._in_flight
        if gloo is not None:
            # Gloo has no abort, but one wait that times out fails all the others and drops the connection.
            with contextlib.suppress(RuntimeError):
                self._post(gloo, _RECV, self._unused, _NEVER_SENT).wait(timedelta(milliseconds=1))
        if cards is not None and self.device is not None:
            if in_flight and not self.device.vendor.aborts_transfers:
                self.device.keep(cards)  # destroying it would wait for the transfer, with the GIL held
                return
            with contextlib.suppress(RuntimeError):
                self.device.vendor.abort(cards)

    def _meet(self, store: Store, rank: int, timeout_s: float) -> str:
        """Refuse ends that no backend can join, and agree on a name that no other group has."""
        kind, card = (self.device.vendor.kind, self.device.identity) if self.device else ("cpu", "")
        nonce, refusal = secrets.token_hex(8), self.device and obstacle(self.device)
        store.set(f"end{rank}", f"{kind}|{card}|{nonce}|{refusal or ''}")
        deadline = Deadline(timeout_s)
        while not store.check([f"end{self._peer}"]):  # a file store's own wait counts in whole seconds
            if not self._wanted():
                raise DeviceError("the link was given up before its peer joined")
            self._pause(deadline, 0.005)
        peer_kind, peer_card, peer_nonce, peer_refusal = store.get(f"end{self._peer}").decode().split("|")
        if refusal or peer_refusal:
            raise DeviceError(refusal or f"at the link's other end, {peer_refusal}")
        self._leads = card < peer_card
        if peer_kind != kind:
            raise DeviceError(f"a link cannot join {kind} memory to {peer_kind} memory")
        if card and peer_card == card:
            raise DeviceError(f"both ends of the link are on {card}: use IPC within a card")
        return f"streamq-{min(nonce, peer_nonce)}"

    def _transfer(self, direction: int, tensor: torch.Tensor, after: Event | None, timeout_s: float) -> None:
        place = self.device.torch_device if self.device else torch.device("cpu")
        if tensor.device != place or tensor.dtype != torch.uint8 or tensor.ndim != 1 or not tensor.is_contiguous():
            raise DeviceError(f"this link moves only flat contiguous uint8 tensors on {place}")
        gloo, cards = self._gloo, self._cards
        if self.closed:
            raise DeviceError("the link is closed: make a new one")
        if not self._busy.acquire(blocking=False):
            raise DeviceError("the link is busy: it carries one transfer at a time")
        try:
            what = f"the peer to {'receive' if direction == _SEND else 'send'} {tensor.numel()} bytes"
            with self._failing(what, timeout_s) as deadline:
                self._agree(gloo, direction, tensor.numel(), deadline)
                if tensor.numel() and self.device:
                    with self._turn(self.device, gloo, deadline):
                        self._move_on_card(self.device, cards, direction, tensor, after, deadline)
                elif tensor.numel():
                    self._post(gloo, direction, tensor, _PAYLOAD).wait(_left(deadline))
        finally:
            self._busy.release()

    def _agree(self, gloo: Any, direction: int, nbytes: int, deadline: Deadline) -> None:
        mine, theirs = torch.tensor([[direction, nbytes], [0, 0]], device="cpu")
        # The receive is awaited first: gloo fails it when the peer closes, but may leave a send waiting.
        for work in (self._post(gloo, _RECV, theirs, _HEADER), self._post(gloo, _SEND, mine, _HEADER)):
            work.wait(_left(deadline))
        peer_direction, peer_nbytes = theirs.tolist()
        if peer_direction == direction:
            raise DeviceError(f"both ends of the link called {'send' if direction == _SEND else 'recv'}")
        if peer_nbytes != nbytes:
            raise DeviceError(f"this end of the link has {nbytes} bytes and the other {peer_nbytes}")

    @contextlib.contextmanager
    def _turn(self, device: Device, gloo: Any, deadline: Deadline) -> Iterator[None]:
        """Have both cards to this link alone, where links may share a stream and crossed transfers would deadlock.

        Every link takes its two cards in the order of their identities, so no ring of links waits for itself.
        """
        if device.vendor.aborts_transfers:
            yield
            return
        word = torch.zeros(1, device="cpu")
        if not self._leads:
            self._post(gloo, _RECV, word, _TURN).wait(_left(deadline))
        while not device.turn.acquire(timeout=_PROBE_S):
            self._pause(deadline, 0)
        try:
            works = [self._post(gloo, _RECV, self._unused, _TURN)] if self._leads else []
            for work in [*works, self._post(gloo, _SEND, word, _TURN)]:
                work.wait(_left(deadline))
            yield
        finally:
            device.turn.release()

    def _move_on_card(
        self, device: Device, cards: Any, direction: int, tensor: torch.Tensor, after: Event | None, deadline: Deadline
    ) -> None:
        with device.on(self._stream):
            if after is not None:
                device.order_after(after)
            with self._state:
                self._pause(deadline, 0)
                self._in_flight = True
            work = self._post(cards, direction, tensor, 0)
            probe_at = time.monotonic() + _PROBE_S
            while not work.is_completed():
                self._pause(deadline, _POLL_S)
                if time.monotonic() > probe_at:
                    probe_at += _PROBE_S
                    self._probe(work)
            work.wait()
            self._in_flight = False
        if self.closed:  # an aborted kernel also counts as complete
            raise RuntimeError("aborted")

    def _probe(self, work: Any) -> None:
        if self.peer_has_gone():
            self._closed.wait(_PROBE_S)  # the peer may have finished and closed just ahead of this end
            if not work.is_completed():
                raise RuntimeError("the peer has gone")

    def _post(self, backend: Any, direction: int, tensor: torch.Tensor, tag: int) -> Any:
        return (backend.send if direction == _SEND else backend.recv)([tensor], self._peer, tag)

    def _pause(self, deadline: Deadline, seconds: float) -> None:
        if self._closed.wait(seconds) or not deadline.left_s:
            raise RuntimeError("aborted")

    @contextlib.contextmanager
    def _failing(self, what: str, timeout_s: float) -> Iterator[Deadline]:
        """Give the deadline, and turn the backends' errors into ours."""
        deadline = Deadline(timeout_s)
        try:
            yield deadline
        except StreamqError:
            self.abort()
            raise
        except (AttributeError, RuntimeError) as error:
            late, reason = not deadline.left_s, "it was aborted" if self.closed else error
            self.abort()
            if late:
                raise Timeout(f"waited {timeout_s} s for {what}") from error
            raise DeviceError(f"the link failed while waiting for {what}: {reason}") from error


def _left(deadline: Deadline) -> timedelta:
    # Gloo rounds down to milliseconds, and takes zero for no limit.
    return timedelta(seconds=deadline.left_s + 0.002)


def _gloo(store: Store, rank: int, timeout_s: float) -> Any:
    gloo: Any = ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname="127.0.0.1")]
    options._timeout, options._threads = timedelta(seconds=timeout_s), 1
    return gloo(store, rank, 2, options)


def _card_backend(device: Device, store: Store, rank: int, name: str) -> Any:
    """A backend whose watchdog does not end the process when the peer fails. Only the environment can say so."""
    with _switched_off(device.vendor.watchdog_variable):
        return device.vendor.backend(store, rank, name, _NO_TIMEOUT)


@contextlib.contextmanager
def _switched_off(variable: str) -> Iterator[None]:
    """Set a variable to 0 until the last of several overlapping blocks ends.

    They are counted, not serialised: two processes that each made two links in turn could wait for each other.
    """
    with _environment:
        users, before = _overrides.get(variable, (0, os.environ.get(variable)))
        _overrides[variable] = users + 1, before
        os.environ[variable] = "0"
    try:
        yield
    finally:
        with _environment:
            users, before = _overrides.pop(variable)
            if users > 1:
                _overrides[variable] = users - 1, before
            elif before is None:
                del os.environ[variable]
            else:
                os.environ[variable] = before
