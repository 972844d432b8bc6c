"""Where a copy of a unit is on disk."""

from __future__ import annotations

from typing import Annotated

import msgspec

_Count = Annotated[int, msgspec.Meta(ge=0)]
_Bytes = Annotated[int, msgspec.Meta(ge=0, le=1 << 56)]  # sums of these are still a file's offsets


class Place(msgspec.Struct, array_like=True, frozen=True, gc=False):
    segment: _Count
    offset: _Bytes
    nbytes: _Bytes
    checksum: int  # XXH3-64
    kept: list[int] | None = None  # which of the unit's rows this copy has, if not all
