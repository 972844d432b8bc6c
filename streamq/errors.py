"""The errors that streamq raises. Each has a stable code, which is how it crosses the wire."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

UNIT_LOST = "their only copy was on a node that was lost, a disk that damaged it, or the card of a producer that died"


class StreamqError(Exception):
    """The base of every streamq error. `keys` lists the samples concerned, where there are any."""

    code: ClassVar[str] = "error"

    def __init__(self, message: str, keys: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.keys = list(keys)

    def __reduce__(self) -> tuple[Any, ...]:
        """Unpickling would call `__init__` with the message, which not every subclass takes."""
        return _rebuilt, (type(self), self.args), vars(self)


def _rebuilt(kind: type[StreamqError], args: tuple[Any, ...]) -> StreamqError:
    error = kind.__new__(kind)
    error.args = args
    return error


class UsageError(StreamqError, ValueError):
    """An argument or a sequence of calls that can never work."""

    code = "usage"


class SchemaError(UsageError):
    """A value, task or stream option that the stream cannot take."""

    code = "schema"


class BlobsMissing(StreamqError):
    """Private: a put refers to blobs, whose digests are `keys`, that are not held. The writer sends their bytes."""

    code = "blobs_missing"


class Repeated(SchemaError):
    """Private: the field has a chunk in this one's place, so the writer compares the two."""

    code = "repeated"


class Whole(SchemaError):
    """Private: the chunk is to follow whole values, which the writer describes.

    `keys` are their stamp, and then each one's name and length. That is 0 if the engine does not know it.
    """

    code = "whole"


class Changed(SchemaError):
    """Private: the values that an update was made from have changed, so the writer makes it again."""

    code = "changed"


class CapacityError(StreamqError):
    """Something does not fit a budget, a slot or a stated limit."""

    code = "capacity"


class SampleNotFound(StreamqError, LookupError):
    """The key, or a field of it, is not in the stream."""

    code = "sample_not_found"


class SampleLost(StreamqError):
    """The samples in `keys` will not be delivered."""

    code = "sample_lost"


class LeaseExpired(StreamqError):
    """The batch no longer belongs to this consumer."""

    code = "lease_expired"


class StreamClosed(StreamqError):
    """The stream takes no new keys."""

    code = "stream_closed"


class ProducerFailed(StreamqError):
    """A producer called `fail`."""

    code = "producer_failed"


class EngineUnavailable(StreamqError):
    """The engine cannot be started or reached."""

    code = "engine_unavailable"


class AuthError(StreamqError):
    """The peer is not allowed to connect."""

    code = "auth"


class ProtocolError(StreamqError):
    """A control message or a unit is malformed, too large, or of another version."""

    code = "protocol"


class StorageError(StreamqError):
    """A checkpoint, a journal or a spill file cannot be written or read."""

    code = "storage"


class PathError(StreamqError):
    """No path driver could move a batch."""

    code = "path"


class Replan(PathError):
    """Private: the units are not where a plan said, so the reader asks again."""

    code = "replan"


class DeviceError(StreamqError):
    """An accelerator is missing, full, or cannot use the tensor that it was given."""

    code = "device"


class Timeout(StreamqError, TimeoutError):
    """A wait ran out. The message says what was being waited for."""

    code = "timeout"


BY_CODE: dict[str, type[StreamqError]] = {
    kind.code: kind for kind in list(globals().values()) if isinstance(kind, type) and issubclass(kind, StreamqError)
}


def name_some(names: Sequence[str], most: int = 5) -> str:
    """Quote the first few of many names, for a message."""
    shown = ", ".join(map(repr, names[:most]))
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"


def stream_deleted(name: str) -> StreamClosed:
    return StreamClosed(f"stream {name!r} was deleted: to use a new stream of that name, call stream({name!r}) again")
