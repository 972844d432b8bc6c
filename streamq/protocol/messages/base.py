"""What every message is made of, and the two answers to a request."""

from __future__ import annotations

from typing import Annotated, Any, Literal

import msgspec

from streamq.errors import BY_CODE, StreamqError
from streamq.sizes import MiB

MESSAGE_BYTES_MAX = 64 * MiB
NAME_CHARS_MAX = 1024
FIELDS_MAX = 1024

Count = Annotated[int, msgspec.Meta(ge=0)]
Positive = Annotated[int, msgspec.Meta(gt=0)]
ByteCount = Annotated[int, msgspec.Meta(ge=0, le=1 << 48)]  # so that a sum of them can be stored
Seconds = Annotated[float, msgspec.Meta(ge=0)]
Name = Annotated[str, msgspec.Meta(min_length=1, max_length=NAME_CHARS_MAX)]
Keys = Annotated[list[Name], msgspec.Meta(min_length=1)]
Tags = dict[str, Any]
Bounds = tuple[int | None, int | None]  # of a slice
# Marks a key-value table, in which a field's rows may differ in kind and dtype. Both values are stored, and mean that.
Loose = Literal["kinds", "dtypes"]


class Message(msgspec.Struct, array_like=True, tag=True):
    pass


class _FromHandle(Message, kw_only=True):
    stream_id: str = ""  # if set, the stream that it names must be this one, and not a later one of that name


class Call(_FromHandle):
    """A request that is answered. The channel fills in `id`; 0 asks for no answer."""

    id: Count


class Reply(Message):
    id: int
    value: Any = None


class Failure(Message):
    """With `id` 0, the connection itself has failed."""

    id: int
    code: str
    message: str
    keys: list[str]

    @classmethod
    def of(cls, id: int, error: StreamqError) -> Failure:
        return cls(id, error.code, str(error), error.keys)

    def error(self) -> StreamqError:
        return BY_CODE.get(self.code, StreamqError)(self.message, self.keys)
