"""The records of a bulk connection, at their receiver: whatever happens to them, it gives out only what was sent.

An input is whether they are encrypted, the sizes of the views that they are received into, and the pieces of the wire.
"""

import contextlib
import socket
from collections import deque
from collections.abc import Iterator
from random import Random

import msgspec

from fuzz.mutating import MALFORMED
from streamq.net.cipher import Cipher
from streamq.net.records import Checksum, Records

_SENT = Random(0).randbytes(400)
_RECORD_BYTES = 100
_decode = msgspec.msgpack.Decoder(tuple[bool, list[int], list[bytes]]).decode


def records_on(sock: socket.socket, encrypt: bool = False) -> Records:
    """A connection that is past its handshake."""
    return Records(sock, *(Cipher(b"secret") if encrypt else Checksum() for _ in range(2)))


def send_in_records(sock: socket.socket, data: bytes) -> None:
    records_on(sock).send(deque([memoryview(data)]))


def seeds() -> Iterator[bytes]:
    for encrypt in (True, False):
        ours, theirs = socket.socketpair()
        with ours, theirs:
            records, pieces = records_on(ours, encrypt), []
            for start in range(0, len(_SENT), _RECORD_BYTES):
                records.send(deque([memoryview(_SENT)[start : start + _RECORD_BYTES]]))
                pieces.append(theirs.recv(1 << 16))
        for sizes in ([400], [4, 0, 96, 250], [1, 120]):
            yield msgspec.msgpack.encode([encrypt, sizes, pieces])


def run(data: bytes) -> bool:
    try:
        encrypt, sizes, pieces = _decode(data)
    except MALFORMED:
        encrypt, sizes, pieces = len(data) % 2 == 0, [len(_SENT)], [data]
    buffers = [bytearray(size % 512) for size in sizes]
    views, (ours, theirs) = deque([memoryview(buffer) for buffer in buffers]), socket.socketpair()
    with ours, theirs, contextlib.suppress(ConnectionError):
        records = records_on(theirs, encrypt)
        for piece in pieces:  # as a node receives: without blocking, and going on where it stopped
            ours.sendall(piece[: 1 << 16])
            if records.receive(views, socket.MSG_DONTWAIT):
                break
    received = b"".join(buffers)
    assert _SENT.startswith(received[: len(received) - sum(map(len, views))]), "bytes were taken that nobody sent"
    return not views
