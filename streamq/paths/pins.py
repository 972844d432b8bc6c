"""Keeps chunks of arenas registered as pinned memory, so that a card can reach units where they lie."""

from __future__ import annotations

import threading
from collections.abc import Iterable

import torch

from streamq.devices import Device, register_host, unregister_host
from streamq.paths.driver import Pages
from streamq.tiers.pages import address_of

_lock = threading.Lock()
_arenas: dict[int, _PinnedArena] = {}  # by address. A range can be registered only once in a process.


class _PinnedArena:
    def __init__(self, device: Device, pages: Pages) -> None:
        self.device = device
        self.memory = pages.arena  # it must stay mapped while it is registered
        self.tensor = torch.frombuffer(pages.arena, dtype=torch.uint8)
        self.address = address_of(pages.arena)
        self.chunk_bytes = pages.chunk_bytes
        self.epoch = pages.epoch
        self.chunks: set[int] = set()
        self.refused = False
        self.users = 0
        self.owners: set[object] = set()

    def cover(self, pages: Pages, nbytes: int) -> bool:
        if pages.epoch > self.epoch:  # the engine has replaced pages, and a registration would still see the old ones
            if self.users:
                return False
            self.unpin()
            self.epoch = pages.epoch
        step, base = self.chunk_bytes, self.address
        for address in range(base + pages.offset // step * step, base + pages.offset + nbytes, step):
            if address not in self.chunks:
                self.refused = self.refused or not register_host(self.device, address, step)
                if self.refused:
                    return False
                self.chunks.add(address)
        return True

    def unpin(self) -> None:
        while self.chunks:
            unregister_host(self.device, self.chunks.pop())


class pinned:
    """The arena, if these blocks of it, each with its length, are pinned. They stay so until the block ends."""

    def __init__(self, owner: object, device: Device, blocks: Iterable[tuple[Pages, int]]) -> None:
        self._owner, self._device = owner, device
        self._newest_first = sorted(blocks, key=lambda block: -block[0].epoch)

    def __enter__(self) -> _PinnedArena | None:
        pages, device = self._newest_first[0][0], self._device
        with _lock:
            address = address_of(pages.arena)
            if len(_arenas) > (address in _arenas):  # after an engine's restart, the old arena must not stay pinned
                _release(self._owner, but=address)
            self._arena = arena = _arenas.get(address) or _arenas.setdefault(address, _PinnedArena(device, pages))
            arena.owners.add(self._owner)
            covered = arena.device.vendor is device.vendor and all(arena.cover(*one) for one in self._newest_first)
            arena.users += 1
        return arena if covered else None

    def __exit__(self, *_: object) -> None:
        with _lock:
            self._arena.users -= 1


def release(owner: object) -> None:
    with _lock:
        _release(owner)


def _release(owner: object, but: int | None = None) -> None:
    for address, arena in list(_arenas.items()):
        if address != but and not (arena.users and arena.owners == {owner}):
            arena.owners.discard(owner)
            if not arena.owners:
                del _arenas[address]
                arena.unpin() if arena.device.failure is None else arena.device.keep(arena)
