"""What workers tell the checker. All share one socket of datagrams, so events are whole and in causal order."""

import socket
from collections.abc import Iterator
from typing import Any, Literal

import msgspec

Outcome = Literal["applied", "refused", "unknown"]


class _Event(msgspec.Struct, tag=True, array_like=True):
    worker: str
    stream: str


class Putting(_Event):
    """Sent before the put."""

    first: int
    checksums: list[int]
    nbytes: int


class Put(_Event):
    first: int
    outcome: Outcome


class Scored(_Event):
    ids: list[int]


class Delivered(_Event):
    """Sent before the acknowledgement."""

    task: str
    ids: list[int]
    checksums: list[int]
    scores: list[int] | None = None


class Acked(_Event):
    task: str
    ids: list[int]


class Lost(_Event):
    task: str
    ids: list[int]


class Raised(_Event):
    """An error that the documentation allows under some fault."""

    error: str


class Observed(_Event):
    asked_at: float
    stats: dict[str, Any]


class Prompting(_Event):
    """Sent before the put that begins one of the job's groups, and again once it has returned."""

    first: int
    applied: bool


class Happened(_Event):
    """Something that the report counts."""

    what: str


class Found(_Event):
    """What `list_abandoned` gave."""

    ids: list[int]


class Dropped(_Event):
    reason: str
    ids: list[int]


class Row(msgspec.Struct, array_like=True):
    id: int
    uid: int
    tokens: bytes
    prompt: int  # a checksum, as is the next
    logprobs: int
    reward: int
    versions: list[Any]  # of its chunks


class Stepped(_Event):
    rank: int
    step: int
    version: int  # that the rank had advanced to
    rows: list[Row]


class Acking(_Event):
    """Sent before a rank's acknowledgement, and again once it has returned."""

    rank: int
    step: int
    done: bool


class Saving(_Event):
    """Sent before a checkpoint."""


class Saved(_Event):
    path: str
    version: int


JobEvent = Prompting | Happened | Found | Dropped | Stepped | Acking | Saving | Saved
Event = Putting | Put | Scored | Delivered | Acked | Lost | Raised | Observed | JobEvent
_DECODER = msgspec.msgpack.Decoder(Event)
_BYTES_MAX = 1 << 17
LOST_IDS_MAX = 8192  # in one event


class Line:
    def __init__(self) -> None:
        self.receiver, self._sender = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self.receiver.setblocking(False)

    def send(self, event: Event) -> None:
        self._sender.send(msgspec.msgpack.encode(event))

    def received(self) -> Iterator[Event]:
        while True:
            try:
                yield _DECODER.decode(self.receiver.recv(_BYTES_MAX))
            except BlockingIOError:
                return
