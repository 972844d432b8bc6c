"""Keeps chunks of arenas registered as pinned memory, so that a card can reach units where they lie."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterable, Iterator

from streamq.devices import Device, register_host, unregister_host
from streamq.paths.driver import Pages
from streamq.tiers.pages import address_of

_lock = threading.Lock()
_arenas: dict[int, _PinnedArena] = {}  # by address. A range can be registered only once in a process.


class _PinnedArena:
    def __init__(self, device: Device, pages: Pages) -> None:
        self.device = device
        self.memory = pages.arena  # it must stay mapped while it is registered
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
        step, base = pages.chunk_bytes, address_of(self.memory)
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


@contextlib.contextmanager
def pinned(owner: object, device: Device, blocks: Iterable[tuple[Pages, int]]) -> Iterator[bool]:
    """Whether these blocks of one arena, each with its length, are pinned. If so they stay so until the block ends."""
    newest_first = sorted(blocks, key=lambda block: -block[0].epoch)
    pages = newest_first[0][0]
    with _lock:
        address = address_of(pages.arena)
        _release(owner, but=address)  # after an engine's restart, the old arena must not stay pinned and mapped
        arena = _arenas.setdefault(address, _PinnedArena(device, pages))
        arena.owners.add(owner)
        covered = arena.device.vendor is device.vendor and all(arena.cover(*block) for block in newest_first)
        arena.users += 1
    try:
        yield covered
    finally:
        with _lock:
            arena.users -= 1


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
