"""What the catalog asks the engine to do. Effects are carried out in order."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from streamq.engine.catalog.records import Record
from streamq.engine.catalog.unit import Unit
from streamq.protocol.messages import Message, Plan, Reply


class Read(NamedTuple):
    """A plan that names its units by their indexes in `units`, and does not yet say where they are."""

    plan: Plan
    units: list[Unit]
    mirrored: tuple[str, ...] = ()  # if its node has several readers of these samples: all the fields that they read


@dataclass(slots=True)
class Deliver:
    peer: int
    read: Read


@dataclass(slots=True)
class Notify:
    peer: int
    message: Message


@dataclass(slots=True)
class ReplyOnceSynced:
    """The reply promises that a change will survive a crash, so it waits for the journal."""

    peer: int
    reply: Reply


@dataclass(slots=True)
class Persist:
    """Save all that a durable stream holds, if that has not been done, and then answer request `id`."""

    peer: int
    id: int
    stream: str


@dataclass(slots=True)
class Free:
    """No sample refers to the unit any more."""

    unit: Unit


@dataclass(slots=True)
class Thin:
    """These have lost rows, which their copies need not keep."""

    units: set[Unit]


@dataclass(slots=True)
class Log:
    """A durable stream has changed."""

    record: Record


Effect = Deliver | Notify | ReplyOnceSynced | Persist | Free | Thin | Log
