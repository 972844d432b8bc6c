"""Changes one value in a MessagePack document, so that it still parses, and reaches the code behind the parser."""

import contextlib
import copy
from collections.abc import Iterator
from random import Random
from typing import Any

import msgspec
from msgspec.msgpack import Ext

_EDGES = [0, 1, 2, -1, 7, 63, 64, 255, 4096, 1 << 20, (1 << 31) - 1, 1 << 32, 1 << 40, (1 << 63) - 1, -(1 << 63)]
_ODD: list[Any] = [
    *_EDGES, (1 << 64) - 1, None, True, False, "", "x" * 1025, "\0", b"", b"\xc0", [], [[]], {}, {"": None},
    0.0, 1e-9, 1e300, float("inf"), float("nan"), Ext(1, b""),
]  # fmt: skip
MALFORMED = (msgspec.DecodeError, RecursionError, ValueError, TypeError)


def mutate(data: bytes, chance: Random) -> bytes:
    """Bytes that are no MessagePack get a changed byte or integer."""
    with contextlib.suppress(*MALFORMED, OverflowError):
        root = [msgspec.msgpack.decode(data)]
        places = list(_places(root))
        parent, key = chance.choice(places)
        parent[key] = _changed(parent[key], [other[at] for other, at in places], chance)
        return msgspec.msgpack.encode(root[0])
    return _scratched(data, chance)


def _places(node: Any) -> Iterator[tuple[Any, Any]]:
    for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from _places(node[key])
        if isinstance(node[key], bytes | Ext):  # they have an inside too, so they deserve more turns
            yield from [(node, key)] * min(len(getattr(node[key], "data", node[key])) // 16, 32)


def _changed(value: Any, others: list[Any], chance: Random) -> Any:
    roll = chance.random()
    if roll < 0.15:
        return copy.deepcopy(chance.choice(_ODD))
    if roll < 0.35 or value is None or isinstance(value, str):
        kin = [other for other in others if value is None or type(other) is type(value)]
        return msgspec.msgpack.decode(msgspec.msgpack.encode(chance.choice(kin)))
    if isinstance(value, bool):
        return not value
    if isinstance(value, int | float):
        return chance.choice([*_EDGES, *[value + step for step in (-8, -2, -1, -1, 1, 1, 2, 8)]])
    if isinstance(value, bytes):
        return mutate(value, chance)
    if isinstance(value, Ext):
        return (
            Ext(chance.randint(0, 16), value.data) if roll < 0.5 else Ext(value.code, mutate(bytes(value.data), chance))
        )
    if isinstance(value, list) and value:
        item = value.pop(chance.randrange(len(value)))
        for _ in range(chance.randint(0, 2)):
            value.insert(chance.randint(0, len(value)), item)
    elif isinstance(value, dict) and value:
        item = value.pop(chance.choice(list(value)))
        value[chance.choice([other for other in others if isinstance(other, str | int)] or [""])] = item
    return value


def _scratched(data: bytes, chance: Random) -> bytes:
    at, width = chance.randint(0, len(data)), chance.choice([1, 1, 4, 8, 8])
    at -= at % width
    old = int.from_bytes(data[at : at + width], "little")
    new = chance.choice([chance.choice(_EDGES), old + chance.randint(-9, 9), chance.getrandbits(8)])
    rest = b"" if chance.random() < 0.05 else data[at + width :]
    return data[:at] + int(new % 256**width).to_bytes(width, "little") + rest


def items(data: bytes) -> list[bytes] | None:
    """The encoded items of an input that is a MessagePack array. Any other input is for the parser as it is."""
    with contextlib.suppress(*MALFORMED):
        return list(map(bytes, msgspec.msgpack.decode(data, type=list[msgspec.Raw])))
    return None
