"""Finds which leaves are equal, and the narrowest type of integers, with as little reading as it can.

A digest costs next to nothing while a blob is being copied. So a value is hashed beforehand, which may save its copy,
only if its *glimpse*, a few words from all over it, has been seen before. Likewise the type of a new blob's
integers is guessed from a few of them, and checked during the copy.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Iterable
from functools import partial
from typing import Any

import numpy as np
import xxhash

from streamq.units.copying import Job, memory_at, move_unlocked, run_all
from streamq.units.leaves import BLOB_BYTES_MIN, NARROW_BYTES_MIN, PIECE_BYTES, WIDE_NAMES, WIDTHS, Leaf, stored_bytes

_NARROW = [(name, np.iinfo(name)) for name in ("uint8", "int8", "int16", "int32")]
_LOOKED_AT_ONCE_MAX = 256  # leaves. A look at more takes milliseconds, so it is left to `run`
_PROBED_ITEMS = 251
_GLIMPSED_WORDS = 61  # a prime, so that they do not all fall in one column


def _narrowest(dtype: str, least: int, most: int) -> str:
    return next((name for name, n in _NARROW if n.min <= least and most <= n.max and WIDTHS[name] < WIDTHS[dtype]), "")


def _pieces(leaf: Leaf) -> list[memoryview]:
    memory = memory_at(leaf.address, leaf.nbytes)
    return [memory[at : at + PIECE_BYTES] for at in range(0, leaf.nbytes, PIECE_BYTES)]


def _glimpse(leaf: Leaf) -> int:
    words = memory_at(leaf.address, leaf.nbytes // 8 * 8).cast("Q")
    return hash((leaf.dtype, leaf.nbytes, words[:: len(words) // _GLIMPSED_WORDS].tobytes()))


def _guess(leaf: Leaf) -> str:
    """It can be no narrower than this."""
    if leaf.dtype not in WIDE_NAMES or leaf.nbytes < NARROW_BYTES_MIN:
        return ""
    items = np.frombuffer(memory_at(leaf.address, leaf.nbytes), leaf.dtype)
    some = items[:: -(len(items) // _PROBED_ITEMS | 1)].tolist()
    return _narrowest(leaf.dtype, min(some), max(some))


def _range_of(piece: memoryview, dtype: str) -> tuple[int, int]:
    items, width = np.frombuffer(piece, dtype), WIDTHS[dtype]
    most = int(items.view(f"u{width}").max())
    return (int(items.min()), int(items.max())) if most >> (8 * width - 1) else (0, most)  # one may be negative


def _note_range(piece: memoryview, dtype: str, extremes: list[int]) -> None:
    extremes += _range_of(piece, dtype)


class Misjudged(Exception):
    """Some integer does not fit the type that was guessed. Study the leaves again, with no guessing."""


class Hashing:
    """Jobs that find the digest of a leaf's stored bytes. With a `target` they store them there, and hash that copy."""

    def __init__(self, leaf: Leaf, target: int = 0) -> None:
        self._leaf, self._target = leaf, target
        self._pieces = _pieces(leaf)
        self._digests = [b""] * len(self._pieces)

    @property
    def jobs(self) -> list[Job]:
        """They are not kept here: that cycle would hold the caller's value until the next collection."""
        return [partial(self._hash, *each) for each in enumerate(self._pieces)]

    def digest(self) -> bytes:
        return xxhash.xxh3_128_digest(b"".join([f"{self._leaf.dtype} {self._leaf.narrow}".encode(), *self._digests]))

    def _hash(self, number: int, piece: memoryview) -> None:
        dtype, narrow, stored = self._leaf.dtype, self._leaf.narrow, piece
        if self._target:
            target = self._target + stored_bytes(number * PIECE_BYTES, dtype, narrow)
            stored = memory_at(target, stored_bytes(len(piece), dtype, narrow))
            if narrow:
                least, most = _range_of(piece, dtype) if self._leaf.is_guessed else (0, 0)
                if least < np.iinfo(narrow).min or most > np.iinfo(narrow).max:
                    raise Misjudged
                np.copyto(np.frombuffer(stored, narrow), np.frombuffer(piece, dtype), "unsafe")
            else:
                move_unlocked(target, self._leaf.address + number * PIECE_BYTES, len(piece))
        elif narrow:
            stored = np.frombuffer(piece, dtype).astype(narrow).data
        (hasher := xxhash.xxh3_128()).update(stored)  # unlike the single call, this lets go of the GIL
        self._digests[number] = hasher.digest()


class Study:
    """Of a unit's host leaves. With the glimpses that were `seen` before, large ones become blobs."""

    def __init__(self, leaves: Iterable[Leaf], seen: Container[int] | None, guessing: bool) -> None:
        self._leaves, self._seen, self._guessing = list(leaves), seen, guessing
        self._blocks: dict[Any, list[Leaf]] = {}  # leaves that are the very same memory
        self._ranged: list[list[Leaf]] = []
        self._repeated: list[list[Leaf]] = []
        if len(self._leaves) > _LOOKED_AT_ONCE_MAX or any(leaf.is_scattered for leaf in self._leaves):
            self.nbytes = sum(leaf.nbytes for leaf in self._leaves)  # that `run` will go through
        else:
            self._look()

    def run(self) -> None:
        """Blocking."""
        if not self._blocks:
            self._look()
        ranges = [(same, list[int]()) for same in self._ranged]
        jobs = [partial(_note_range, each, same[0].dtype, found) for same, found in ranges for each in _pieces(same[0])]
        run_all(jobs, self.nbytes)
        for same, extremes in ranges:
            for leaf in same:
                leaf.narrow = _narrowest(leaf.dtype, min(extremes), max(extremes))
        hashings = [Hashing(same[0]) for same in self._repeated]
        run_all([job for hashing in hashings for job in hashing.jobs], self.nbytes)
        for same, hashing in zip(self._repeated, hashings, strict=True):
            for leaf in same:
                leaf.digest = hashing.digest()

    def _look(self) -> None:
        for leaf in self._leaves:
            leaf.locate()
            leaf.digest, leaf.glimpse = b"", None
            same = self._blocks.setdefault((leaf.address, leaf.nbytes, leaf.dtype), [])
            if self._seen is not None and leaf.nbytes >= BLOB_BYTES_MIN:
                leaf.glimpse = same[0].glimpse if same else _glimpse(leaf)
            same.append(leaf)
        blocks = self._blocks.values()
        glimpses = Counter(same[0].glimpse for same in blocks)
        repeated = {x for x, count in glimpses.items() if x is not None and (count > 1 or x in (self._seen or ()))}
        for same in blocks:
            narrow, is_new = _guess(same[0]), same[0].glimpse is not None and same[0].glimpse not in repeated
            for leaf in same:
                leaf.narrow, leaf.is_guessed = narrow, is_new and self._guessing
        self._ranged = [same for same in blocks if same[0].narrow and not same[0].is_guessed]
        self._repeated = [same for same in blocks if same[0].glimpse in repeated]
        self.nbytes = sum(same[0].nbytes for same in (*self._ranged, *self._repeated))
