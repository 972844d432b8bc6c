"""Carries values that hold pickles without opening them, so that looking and exporting run none of a writer's code."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from streamq.client.archive.samples import Sealed
from streamq.units.raising import Landed, Raising
from streamq.units.values import ValueCodec


class _Describing(Raising):
    pickles = 0

    def _unpickle(self, data: memoryview) -> str:
        self.pickles += 1
        return "<pickled>"


class SealingCodec(ValueCodec):
    def __init__(self) -> None:
        super().__init__(allow_pickle=False)

    def decode(self, cell: bytes | memoryview, leaves: Mapping[int, Landed] | None = None) -> Any:
        value = (raising := _Describing(False, leaves)).decode(cell)
        if not raising.pickles:
            return value
        return Sealed(bytes(cell), {number: _bytes_of(leaf) for number, leaf in (leaves or {}).items()}, value)

    def decode_rows(self, cells: Sequence[bytes], rows: int) -> list[Any]:
        values: list[Any] | Sealed = super().decode_rows(cells, rows)
        if not isinstance(values, Sealed):
            return values
        return [self.decode(bytes(cell)) for cell in msgspec.msgpack.decode(values.cell, type=list[msgspec.Raw])]


def _bytes_of(leaf: Landed) -> bytes:
    return leaf if isinstance(leaf, bytes) else bytes(leaf[0][leaf[1] : leaf[1] + leaf[2]])


def unsealed(value: Sealed, codec: ValueCodec) -> Any:
    leaves = {number: (memoryview(bytearray(leaf)), 0, len(leaf)) for number, leaf in value.leaves.items()}
    return codec.decode(value.cell, leaves)
