"""A column of tensors that may differ in shape."""

from __future__ import annotations

import copy
import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from operator import index

import torch
from typing_extensions import Self

from streamq.errors import UsageError

Shape = Sequence[int]


def joined(segments: list[torch.Tensor]) -> torch.Tensor:
    """1-D tensors end to end, in a new one. It passes `out`, without which torch 2.1 cannot join float8."""
    return torch.cat(segments, out=segments[0].new_empty(sum(map(torch.Tensor.numel, segments))))


class Rows:
    """A column of tensors, one for each sample, or None."""

    def __len__(self) -> int:
        raise NotImplementedError

    def __iter__(self) -> Iterator[torch.Tensor | None]:
        return map(self._row, range(len(self)))

    def __getitem__(self, row: int) -> torch.Tensor | None:
        return self._row(range(len(self))[index(row)])

    def to(self, device: torch.device | str, non_blocking: bool = False) -> Self:
        """The same column with its tensors on `device`."""
        return self._mapped(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> Self:
        """A copy in pinned memory, as a `DataLoader` asks for."""
        return self._mapped(torch.Tensor.pin_memory)

    def _mapped(self, move: Callable[[torch.Tensor], torch.Tensor]) -> Self:
        moved = copy.copy(self)
        vars(moved).update({name: move(item) for name, item in vars(self).items() if isinstance(item, torch.Tensor)})
        return moved

    def _row(self, row: int) -> torch.Tensor | None:
        raise NotImplementedError


class Ragged(Rows):
    """Row `i` is `values[offsets[i]:offsets[i + 1]]`, in its original shape. Only batches make these."""

    def __init__(
        self, segments: list[torch.Tensor], offsets: torch.Tensor, bounds: list[int], shapes: Mapping[int, Shape | None]
    ) -> None:
        self.offsets = offsets
        self._segments = segments  # one, unless the rows are views of several units
        self._bounds = bounds  # `offsets`, on the host
        self._shapes = shapes  # of rows that may not be 1-D tensors

    @classmethod
    def _of(cls, rows: Sequence[torch.Tensor | None], like: torch.Tensor) -> Ragged:
        """These rows, which have the dtype and the device of `like`. Contiguous ones are not copied."""
        segments = [row.reshape(-1) for row in rows if row is not None] or [like.reshape(-1)[:0]]
        bounds = list(accumulate((0 if row is None else row.numel() for row in rows), initial=0))
        shapes = {at: None if row is None else row.shape for at, row in enumerate(rows)}
        return cls(segments, torch.tensor(bounds, device="cpu").to(like.device), bounds, shapes)

    @cached_property
    def values(self) -> torch.Tensor:
        """All rows, flattened, with no gaps. With `copy=False` this is a copy if the rows lie in several units."""
        return self._segments[0] if len(self._segments) == 1 else joined(self._segments)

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

    def __reduce__(self) -> tuple[type[Ragged], tuple[object, ...]]:
        return Ragged, ([self.values], self.offsets, self._bounds, self._shapes)

    def _mapped(self, move: Callable[[torch.Tensor], torch.Tensor]) -> Self:
        return type(self)([move(self.values)], move(self.offsets), self._bounds, self._shapes)

    def _row(self, row: int) -> torch.Tensor | None:
        shape = self._shape(row)
        if shape is None:
            return None
        start, end = self._bounds[row : row + 2]
        segment = bisect_right(self._starts, start) - 1
        flat = self._segments[segment][start - self._starts[segment] : end - self._starts[segment]]
        if len(flat) < end - start:  # views of a row's chunks
            flat = joined([flat, *self._segments[segment + 1 : bisect_left(self._starts, end)]])[: end - start]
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


class SharedRagged(Ragged):
    """Each row is a view of a row of `distinct`. Only `values` repeats them, in a copy that is made on first use."""

    def __init__(
        self,
        distinct: Ragged,
        index: list[int],
        offsets: torch.Tensor,
        bounds: list[int],
        shapes: Mapping[int, Shape | None],
    ) -> None:
        flat = [None if row is None else row.reshape(-1) for row in distinct]
        segments = [row for value in index if (row := flat[value]) is not None]
        super().__init__(segments or distinct._segments, offsets, bounds, shapes)
        self._distinct = distinct
        self._index = index

    def __reduce__(self) -> tuple[type[Ragged], tuple[object, ...]]:
        return SharedRagged, (self._distinct, self._index, self.offsets, self._bounds, self._shapes)

    def _mapped(self, move: Callable[[torch.Tensor], torch.Tensor]) -> Self:
        return type(self)(self._distinct._mapped(move), self._index, move(self.offsets), self._bounds, self._shapes)
