"""A reader's transfer engines: the buffers that are registered with them, and the fence after a failure."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from streamq.errors import PathError
from streamq.net.fabric import Transport


@dataclass(eq=False, slots=True)
class _Buffer:
    start: int
    end: int
    owner: weakref.ref[object]
    users: int = 0


class Receiver:
    """A buffer stays registered while its owner lives, and no longer: new memory at that address has other pages."""

    def __init__(self, transport: Transport) -> None:
        self.transport = transport
        self.users = 0
        self.closed = threading.Event()
        self.dock: torch.Tensor | None = None  # on Ascend, the one block that is registered
        self.docking = threading.Lock()
        self._buffers: list[_Buffer] = []
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def registered(self, owner: object, address: int, nbytes: int) -> Iterator[bool]:
        """Whether this memory, which lives as long as `owner`, can be read into until the block ends."""
        with self._lock:
            if (buffer := self._find(owner, address, address + nbytes)) is not None:
                buffer.users += 1
        try:
            yield buffer is not None
        finally:
            if buffer is not None:
                with self._lock:
                    buffer.users -= 1
                self._sweep()

    def close(self) -> None:
        with self._lock:
            self._buffers.clear()
            self.transport.close()
            self.dock = None
        self.closed.set()

    def _find(self, owner: object, start: int, end: int) -> _Buffer | None:
        rivals = [buffer for buffer in self._buffers if buffer.start < end and start < buffer.end]
        if rivals and rivals[0].start <= start and end <= rivals[0].end and rivals[0].owner() is not None:
            return rivals[0]
        if any(rival.users for rival in rivals):
            return None
        self._drop(rivals)
        if not self.transport.register(start, end - start):
            return None
        self._buffers.append(_Buffer(start, end, weakref.ref(owner, self._sweep)))
        return self._buffers[-1]

    def _sweep(self, _: object = None) -> None:
        """The collector can call this in a thread that has the lock. Whoever has it sweeps later."""
        if self._lock.acquire(blocking=False):
            try:
                self._drop([buffer for buffer in self._buffers if not buffer.users and buffer.owner() is None])
            finally:
                self._lock.release()

    def _drop(self, buffers: list[_Buffer]) -> None:
        for buffer in buffers:
            self._buffers.remove(buffer)
            self.transport.unregister(buffer.start)


class Receivers:
    """One for each device, since Ascend's fabric ties a transfer engine to a card. Concurrent moves share it."""

    def __init__(self) -> None:
        self._current: dict[object, Receiver] = {}
        self._lock = threading.Lock()
        self._closed = False

    @contextlib.contextmanager
    def use(self, device: object, start: Callable[[], Transport]) -> Iterator[Receiver]:
        """If the block raises, nothing that it began can land any more by the time that the error comes out."""
        with self._lock:
            if self._closed:
                raise PathError("this client is closed")
            if device not in self._current:
                self._current[device] = Receiver(start())
            receiver = self._current[device]
            receiver.users += 1
        try:
            yield receiver
        except BaseException:
            receiver.transport.failed = True
            self._leave(device, receiver)
            receiver.closed.wait()  # for the other moves, which stop after the call that they are in
            raise
        self._leave(device, receiver)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            receivers, self._current = list(self._current.values()), {}
            idle = [receiver for receiver in receivers if not receiver.users]
        for receiver in idle:
            receiver.close()
        for receiver in receivers:
            receiver.closed.wait()

    def _leave(self, device: object, receiver: Receiver) -> None:
        """The last to leave a receiver that is out of service closes it."""
        with self._lock:
            receiver.users -= 1
            if receiver.transport.failed and self._current.get(device) is receiver:
                del self._current[device]
            last = not receiver.users and self._current.get(device) is not receiver
        if last:
            receiver.close()
