"""A stream's fields: each has a bit, and a kind and dtype that its first value fixes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import lru_cache

from streamq.errors import CapacityError, SchemaError
from streamq.protocol.messages import FIELDS_MAX, Loose
from streamq.units.format import Column, Kind, parse_layout

_LAYOUTS_CACHED = 1024


@lru_cache(maxsize=_LAYOUTS_CACHED)
def measured_fields(layout: bytes) -> tuple[str, ...]:
    return tuple(column.name for column in parse_layout(layout).columns if column.has_lengths)


class Schema:
    def __init__(self, stream: str) -> None:
        self.stream = stream
        self.bits: dict[str, int] = {}
        self.columns: dict[str, Column] = {}
        self.loose: Loose | None = None
        self.dtypes: dict[str, str] = {}  # that `schema=` has declared
        self.masks: dict[bytes, int] = {}  # of layouts that were admitted, and would be again

    def check_dtypes(self, dtypes: Mapping[str, str]) -> None:
        """Raise if they contradict what was declared, or what has been written."""
        for name, dtype in dtypes.items():
            written = self.columns.get(name, Column(name, Kind.NONE))
            if self.dtypes.get(name, dtype) != dtype or (written.kind != Kind.NONE and written.dtype != dtype):
                has = f"is declared as {self.dtypes[name]}" if name in self.dtypes else f"holds {written.describe()}"
                raise SchemaError(f"field {name!r} of stream {self.stream!r} {has}, so schema= cannot make it {dtype}")
        if len(self.dtypes.keys() | dtypes.keys()) > FIELDS_MAX:
            raise CapacityError(f"stream {self.stream!r} would have more than {FIELDS_MAX} fields, the limit")

    def mask_of(self, names: Iterable[str]) -> int:
        """Names that nobody has written yet get their bits here."""
        unique = dict.fromkeys(names)
        new = [name for name in unique if name not in self.bits]
        if len(self.bits) + len(new) > FIELDS_MAX:
            raise CapacityError(
                f"stream {self.stream!r} would have more than {FIELDS_MAX} fields, the limit: put many values, such as "
                "a state dict's, as one dict in one field"
            )
        for name in new:
            self.bits[name] = 1 << len(self.bits)
            self.columns[name] = Column(name, Kind.NONE)
        return sum(self.bits[name] for name in unique)

    def known(self, names: Iterable[str]) -> int:
        """`mask_of`, which ignores the names that have no bit."""
        return sum(self.bits.get(name, 0) for name in set(names))

    def names(self, mask: int) -> list[str]:
        return [name for name, bit in self.bits.items() if bit & mask]

    def admit(self, layout: bytes) -> int:
        """The mask of a unit's fields. Raises, having changed nothing, if one contradicts an earlier write."""
        mask = self.masks.get(layout)
        if mask is None:
            if len(self.masks) >= _LAYOUTS_CACHED:
                self.masks.clear()
            columns = [column for column in parse_layout(layout).columns if column.kind < Kind.SHAPES]
            mask = self.masks[layout] = self.extend(columns)
        return mask

    def extend(self, columns: list[Column]) -> int:
        typed = [column for column in columns if column.kind != Kind.NONE]
        for column in typed:
            if self.dtypes.get(column.name, column.dtype) != column.dtype:
                raise SchemaError(
                    f"field {column.name!r} of stream {self.stream!r} is {self.dtypes[column.name]} in its schema, so "
                    f"it cannot take {column.describe()}"
                )
        for column in () if self.loose else typed:
            known = self.columns.get(column.name, column)
            if known.kind != Kind.NONE and known != column and not known.kind == column.kind == Kind.OBJECT:
                raise SchemaError(
                    f"field {column.name!r} of stream {self.stream!r} holds {known.describe()}, not "
                    f"{column.describe()}: convert the value first, since nothing is cast"
                )
        mask = self.mask_of(column.name for column in columns)
        for column in typed:
            if (known := self.columns[column.name]).kind == column.kind == Kind.OBJECT:
                self.columns[column.name] = known if known == column else Column(column.name, Kind.OBJECT)
                continue
            if known.dtype and column.dtype and known.dtype != column.dtype:
                self.masks.clear()
            if column.dtype or not known.dtype:
                self.columns[column.name] = column
        return mask
