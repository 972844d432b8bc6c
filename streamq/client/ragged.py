"""A column of tensors that may differ in shape."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from operator import index

import torch

from streamq.errors import UsageError

Shape = Sequence[int]


class Ragged:
    """Row `i` is `values[offsets[i]:offsets[i + 1]]`, in its original shape. Only batches make these."""

    def __init__(
        self, segments: list[torch.Tensor], offsets: torch.Tensor, bounds: list[int], shapes: Mapping[int, Shape | None]
    ) -> None:
        self.offsets = offsets
        self._segments = segments  # one, unless the rows are views of several units
        self._bounds = bounds  # `offsets`, on the host
        self._shapes = shapes  # of rows that may not be 1-D tensors

    @cached_property
    def values(self) -> torch.Tensor:
        """All rows, flattened, with no gaps. With `copy=False` this is a copy if the rows lie in several units."""
        return self._segments[0] if len(self._segments) == 1 else torch.cat(self._segments)

    @property
    def dtype(self) -> torch.dtype:
        return self._segments[0].dtype

    @property
    def device(self) -> torch.device:
        return self._segments[0].device

    @property
    def shapes(self) -> list[tuple[int, ...] | None]:
        """Each row's shape, or None where the row is None. It reads nothing from the device."""
        return [self._shape(row) for row in range(len(self))]

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __iter__(self) -> Iterator[torch.Tensor | None]:
        return (self[row] for row in range(len(self)))

    def __getitem__(self, row: int) -> torch.Tensor | None:
        row = range(len(self))[index(row)]
        shape = self._shape(row)
        if shape is None:
            return None
        start, end = self._bounds[row : row + 2]
        segment = bisect_right(self._starts, start) - 1
        flat = self._segments[segment][start - self._starts[segment] : end - self._starts[segment]]
        return flat if len(shape) == 1 else flat.view(shape)

    def __repr__(self) -> str:
        return f"Ragged(rows={len(self)}, elements={self._bounds[-1]}, dtype={self.dtype}, device={self.device})"

    def padded(self, value: float = 0) -> torch.Tensor:
        """A new dense tensor, each dimension padded at its end to the longest row. A None row is all padding."""
        shapes = self._shapes_of_one_rank("padded")
        size = [max(sizes) for sizes in zip(*shapes, strict=True)] or [0]
        dense = torch.full((len(self), *size), value, dtype=self.dtype, device=self.device)
        for target, row in zip(dense, self, strict=True):
            if row is not None:
                target[tuple(map(slice, row.shape))] = row
        return dense

    def nested(self, dim: int = 0) -> torch.Tensor:
        """A jagged nested tensor whose rows are ragged in their dimension `dim`. A None row has length 0."""
        shapes = self._shapes_of_one_rank("nested") or [(0,)]
        if not -len(shapes[0]) <= dim < len(shapes[0]):
            raise UsageError(f"nested(dim={dim}): the rows have {len(shapes[0])} dimensions")
        dim %= len(shapes[0])
        others = {(*shape[:dim], *shape[dim + 1 :]) for shape in shapes}
        if len(others) > 1:
            raise UsageError(f"nested(dim={dim}): the rows differ in another dimension too; name that, or use padded()")
        rest = others.pop()
        lengths = [0 if shape is None else shape[dim] for shape in self.shapes]
        if dim == 0 and math.prod(rest) == 1:
            offsets = self.offsets
        else:
            offsets = torch.tensor(list(accumulate(lengths, initial=0)), device=self.device)
        if dim == 0:
            values = self.values.view(sum(lengths), *rest)
        else:
            values = torch.cat([row for row in self if row is not None], dim)
        if not hasattr(torch.nested, "nested_tensor_from_jagged"):
            raise UsageError(f"nested() needs torch 2.3 or later, not {torch.__version__}: use values and offsets")
        return torch.nested.nested_tensor_from_jagged(values, offsets, jagged_dim=dim + 1)

    @cached_property
    def _starts(self) -> list[int]:
        return list(accumulate(map(len, self._segments[:-1]), initial=0))

    def _shape(self, row: int) -> tuple[int, ...] | None:
        shape = self._shapes.get(row, (self._bounds[row + 1] - self._bounds[row],))
        return None if shape is None else tuple(shape)

    def _shapes_of_one_rank(self, method: str) -> list[tuple[int, ...]]:
        shapes = [shape for shape in self.shapes if shape is not None]
        if len(set(map(len, shapes))) > 1:
            raise UsageError(f"{method}() needs rows of one rank, and these differ: index the rows instead")
        return shapes
