"""What the catalog asks the server to do. Effects are carried out in order."""

from __future__ import annotations

from typing import NamedTuple

from streamq.engine.catalog.records import Record
from streamq.engine.catalog.samples.plan import Read
from streamq.engine.catalog.samples.sample import Unit
from streamq.protocol.messages import Message


class Deliver(NamedTuple):
    peer: int
    read: Read


class Notify(NamedTuple):
    peer: int
    message: Message


class Free(NamedTuple):
    """No sample refers to the unit any more."""

    unit: Unit


class Log(NamedTuple):
    """A durable stream has changed."""

    record: Record


Effect = Deliver | Notify | Free | Log
