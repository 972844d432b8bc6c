"""Carries values that hold pickles without opening them, so that looking and exporting run none of a writer's code."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import msgspec

from streamq.client.archive.samples import Sealed
from streamq.errors import SchemaError
from streamq.units.values import ValueCodec


class SealingCodec(ValueCodec):
    def __init__(self) -> None:
        super().__init__(allow_pickle=False)

    def decode_rows(self, cells: Sequence[bytes], rows: int) -> list[Any]:
        try:
            return super().decode_rows(cells, rows)
        except SchemaError:
            if rows == 1:
                return [Sealed(b"".join(cells), {}, "<pickled>")]
        each = msgspec.msgpack.decode(b"".join((b"\xdd", rows.to_bytes(4, "big"), *cells)), type=list[msgspec.Raw])
        return [self.decode_rows([bytes(cell)], 1)[0] for cell in each]


def unsealed(value: Sealed, codec: ValueCodec) -> Any:
    return codec.decode_rows([value.cell], 1)[0]
