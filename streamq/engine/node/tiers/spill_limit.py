"""How much a node may spill: what the user said, or else a share of the disk that follows what others leave."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

import anyio

from streamq.tiers import diskio
from streamq.tiers.ssd import off_loop

_LOOK_EVERY_S = 0.25


class DiskShare:
    """The default limit, from the room that the disk would have with nothing spilled."""

    def __init__(self, directory: str, used_bytes: Callable[[], int]) -> None:
        self._directory = directory
        self._used_bytes = used_bytes
        self._room_bytes = diskio.free_bytes(directory)

    @property
    def most_bytes(self) -> int:
        """A tenth is always left to other writers."""
        return self._room_bytes * 9 // 10

    def limit_bytes(self, memory_bytes: int) -> int:
        """It leaves room for a checkpoint of a full node, and for the one that replaces it.

        Where memory alone is too large for that, a tenth may still be spilled.
        """
        return max((self.most_bytes - 2 * memory_bytes) // 3, self._room_bytes // 10)

    async def follow(self, changed: Callable[[], None]) -> None:
        while True:
            await anyio.sleep(_LOOK_EVERY_S)
            with contextlib.suppress(OSError):  # spilling fails too then, and says why
                used = self._used_bytes()
                free = await off_loop(diskio.free_bytes, self._directory)
                self._room_bytes = free + min(used, self._used_bytes())
                changed()
