"""A connection opens with a greeting each way, whose form never changes, so that any two versions can tell each other
apart. Frames follow: a 4-byte length, then one MessagePack struct.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import Generic, TypeVar

import msgspec

from streamq.errors import CapacityError, ProtocolError
from streamq.protocol.messages.base import (
    MESSAGE_BYTES_MAX,
    Call,
    Message,
)
from streamq.sizes import format_size

VERSION = 2
GREETING = struct.Struct("<4sI")
MAGIC = b"SQCP"
_LENGTH = struct.Struct("<I")
_encode = msgspec.msgpack.Encoder().encode
M = TypeVar("M")


def greeting() -> bytes:
    return GREETING.pack(MAGIC, VERSION)


def check_greeting(data: bytes, peer: str) -> None:
    magic, version = GREETING.unpack(data)
    if magic != MAGIC:
        raise ProtocolError(f"the {peer} does not speak streamq's protocol")
    if version != VERSION:
        raise ProtocolError(
            f"the {peer} speaks protocol version {version}, not {VERSION}: install the same streamq on both sides"
        )


def frame(message: Message) -> bytes:
    body = _encode(message)
    if len(body) > MESSAGE_BYTES_MAX and isinstance(message, Call):
        raise CapacityError(
            f"the keys and tags of this call take {format_size(len(body))}, over the limit of "
            f"{format_size(MESSAGE_BYTES_MAX)} for a control message: split the call"
        )
    return _LENGTH.pack(len(body)) + body


class Deframer(Generic[M]):
    """Turns a byte stream into messages."""

    def __init__(self, decoder: msgspec.msgpack.Decoder[M], bytes_max: int) -> None:
        self._decode = decoder.decode
        self._bytes_max = bytes_max
        self._buffer = bytearray()

    def feed(self, data: bytes) -> Iterator[M]:
        buffer = self._buffer
        buffer += data
        while len(buffer) >= _LENGTH.size:
            (length,) = _LENGTH.unpack_from(buffer)
            if length > self._bytes_max:
                raise ProtocolError(f"a control message of {length} bytes is over the limit of {self._bytes_max}")
            end = _LENGTH.size + length
            if len(buffer) < end:
                return
            body = buffer[_LENGTH.size : end]
            del buffer[:end]
            try:
                message = self._decode(body)
            except (msgspec.DecodeError, RecursionError, ValueError, TypeError) as error:
                raise ProtocolError(f"malformed control message: {error}") from None
            yield message
