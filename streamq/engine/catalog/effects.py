"""What the catalog asks the engine to do. Effects are carried out in order."""

from __future__ import annotations

from msgspec import Raw, Struct

from streamq.engine.catalog.records import Record
from streamq.engine.catalog.unit import Unit
from streamq.errors import ProtocolError
from streamq.protocol.messages import Call, Message, Plan, Reply


class Read(Struct, frozen=True, gc=False):
    """A plan that names its units by their indexes in `units`, and does not yet say where they are."""

    plan: Plan
    units: list[Unit]
    mirrored: tuple[str, ...] = ()  # if its node has several readers of these samples: all the fields that they read


class Deliver(Struct, gc=False):
    peer: int
    read: Read


class Notify(Struct, gc=False):
    peer: int
    message: Message


class ReplyOnceSynced(Struct, gc=False):
    """The reply promises that a change will survive a crash, so it waits for the journal."""

    peer: int
    reply: Reply


class Persist(Struct, gc=False):
    """Save all that a durable stream holds, if that has not been done, and then answer request `id`."""

    peer: int
    id: int
    stream: str


class Refuse(Struct, gc=False):
    """A request that was held, or that became a chore, has ended the peer's conversation."""

    peer: int
    error: ProtocolError


class Recommit(Struct, gc=False):
    """The stream has promised more copies since this commit was held, so its unit needs them first."""

    peer: int
    write: Call  # an `inputs.Write`


class Free(Struct, gc=False):
    """No sample refers to the unit any more."""

    unit: Unit


class Thin(Struct, gc=False):
    """These have lost rows, which their copies need not keep."""

    units: set[Unit]


class Log(Struct, gc=False):
    """A durable stream has changed."""

    record: Record | Raw  # an image is encoded as it is made


Effect = Deliver | Notify | ReplyOnceSynced | Persist | Refuse | Recommit | Free | Thin | Log
