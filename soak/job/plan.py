"""The job's sizes, and the bytes of each of its samples. A sample's key is its number, and groups are consecutive."""

import hashlib
import struct
import zlib
from typing import NamedTuple

import numpy as np

GROUP = 4
BATCH, REWARD_BATCH = 6 * GROUP, 4 * GROUP
MAX_STALENESS, ACCUMULATION = 1, 2
RANKS_MAX = 3
_HEADER = struct.Struct("<3I")


class Turn(NamedTuple):
    attempt: int
    version: int
    link: int  # the checksum of the turns before it


def _noise(size: int, *about: object) -> bytes:
    return hashlib.shake_128(repr(about).encode()).digest(size)


def _number(below: int, *about: object) -> int:
    return int.from_bytes(_noise(4, *about), "little") % below


def is_filtered(id: int) -> bool:
    return not _number(6, "filtered", id // GROUP)


def is_worth_rescuing(id: int) -> bool:
    return bool(_number(4, "rescued", id // GROUP))


def prompt(id: int) -> bytes:
    return _noise(1 + _number(8192, "prompt size", id // GROUP), "prompt", id // GROUP)


def bounds(id: int) -> list[int]:
    """Where its turns start and end, in bytes. All attempts agree on them, so no length gives a splice away."""
    ends = [0]
    for index in range(2 + _number(3, "turns", id)):
        ends.append(ends[-1] + 4 * (8 + _number(120, "length", id, index)))
    return ends


def next_turn(id: int, before: bytes, attempt: int, version: int) -> bytes:
    return _turn(id, len(before), Turn(attempt, version, zlib.crc32(before)))


def _turn(id: int, start: int, turn: Turn) -> bytes:
    end = next(bound for bound in bounds(id) if bound > start)
    return _HEADER.pack(*turn) + _noise(end - start - _HEADER.size, id, start, *turn)


def turns(id: int, tokens: bytes) -> dict[int, Turn] | None:
    """By where they start. None unless there are all of them, each as somebody wrote it."""
    *starts, end = bounds(id)
    if len(tokens) != end:
        return None
    found = {start: Turn(*_HEADER.unpack_from(tokens, start)) for start in starts}
    return found if b"".join(_turn(id, start, turn) for start, turn in found.items()) == tokens else None


def logprobs(tokens: bytes) -> bytes:
    return (np.frombuffer(tokens, np.int32) % 4096 / -256).astype(np.float32).tobytes()
