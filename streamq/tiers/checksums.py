"""XXH3-64, of a whole or of each of its blocks."""

from __future__ import annotations

import xxhash

from streamq.sizes import KiB
from streamq.units.place import SUMMED_BYTES, Place

_HASH_UNLOCKED_BYTES_MIN = 512 * KiB  # getting the GIL back from a busy loop takes longer than hashing less


def checksum(data: bytes | memoryview, seed: int = 0) -> int:
    if len(data) < _HASH_UNLOCKED_BYTES_MIN:
        return xxhash.xxh3_64_intdigest(data, seed)
    digest = xxhash.xxh3_64(seed=seed)
    digest.update(data)  # unlike the one-shot form, this lets go of the GIL
    return digest.intdigest()


def block_sums(data: bytes | memoryview) -> bytes:
    if len(data) <= SUMMED_BYTES:
        return xxhash.xxh3_64_digest(data)
    return b"".join([xxhash.xxh3_64_digest(data[at : at + SUMMED_BYTES]) for at in range(0, len(data), SUMMED_BYTES)])


def is_intact(data: memoryview, place: Place) -> bool:
    return block_sums(data) == place.sums if place.sums else checksum(data) == place.checksum


class BlockSums:
    """`block_sums` of bytes that come in pieces."""

    def __init__(self) -> None:
        self._sums: list[bytes] = []
        self._rest = bytearray()

    def update(self, data: memoryview) -> None:
        head = min(-len(self._rest) % SUMMED_BYTES, len(data))
        tail = len(data) - (len(data) - head) % SUMMED_BYTES
        self._rest += data[:head]
        if len(self._rest) == SUMMED_BYTES:
            self._sums.append(xxhash.xxh3_64_digest(self._rest))
            self._rest.clear()
        if head < tail:
            self._sums.append(block_sums(data[head:tail]))
        self._rest += data[tail:]

    def digest(self) -> bytes:
        return b"".join(self._sums) + (xxhash.xxh3_64_digest(self._rest) if self._rest else b"")


class Check:
    """`is_intact` of bytes that come in pieces."""

    def __init__(self, place: Place) -> None:
        self._wanted = place.sums or (place.checksum % (1 << 64)).to_bytes(8, "big")
        self._digest = BlockSums() if place.sums else xxhash.xxh3_64()
        self.update = self._digest.update

    def passes(self) -> bool:
        return self._digest.digest() == self._wanted
