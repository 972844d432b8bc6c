"""A batch's bytes once they have landed, and the columns that are built on them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from streamq.client.batch.ragged import Ragged, Rows, joined
from streamq.client.batch.resolve import TensorAt, Tensors, Values
from streamq.errors import SchemaError
from streamq.paths.driver import CPU
from streamq.paths.router import Choice
from streamq.protocol import messages as p
from streamq.units.values import ValueCodec


def tensor_in(memory: memoryview, at: int, nbytes: int, dtype: torch.dtype) -> torch.Tensor:
    """The tensor refers to `memory` itself, and has a storage of its own, so it pickles without its neighbours."""
    if not nbytes:
        return torch.empty(0, dtype=dtype, device="cpu")
    return torch.frombuffer(memory, dtype=dtype, count=nbytes // dtype.itemsize, offset=at)


@dataclass(eq=False, repr=False)
class Contents:
    """A landed batch. Its columns become Python objects when they are first asked for."""

    plan: p.Plan
    columns: dict[str, Values | Tensors]
    indexes: dict[str, list[int]]  # of each row among the distinct values, for columns in which rows may share one
    codec: ValueCodec
    tensor_at: TensorAt | None  # None where the spans are used in place
    paths: tuple[Choice, ...]

    def note(self, why: str) -> None:
        """Say why a better path was not taken."""
        self.paths = tuple(choice._replace(reason=f"{choice.reason}; {why}") for choice in self.paths)

    def build(self, name: str) -> torch.Tensor | Rows | list[Any]:
        column = self.columns[name]
        if isinstance(column, Values):
            try:
                return column.decode(self.codec, len(self.plan.keys))
            except SchemaError as error:
                raise SchemaError(f"cannot read field {name!r}: {error}", error.keys) from None
        return self._build_views(column) if self.tensor_at is None else column.build(self.tensor_at)

    def _build_views(self, column: Tensors) -> torch.Tensor | Ragged:
        segments = [tensor_in(source.memory, at, nbytes, column.dtype) for source, at, nbytes in column.spans]
        segments = segments or [torch.empty(0, dtype=column.dtype, device=CPU)]
        if column.bounds is None:
            return joined(segments) if len(segments) > 1 or column.shapes else segments[0]
        return column.ragged(segments, torch.frombuffer(bytearray(column.tables), dtype=torch.int64))
