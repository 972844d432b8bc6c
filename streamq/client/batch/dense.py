"""Columns in the forms that a model takes: padded, and packed."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import accumulate

import torch

from streamq.client.batch.ragged import Rows


@dataclass(eq=False)
class Padded(Rows):
    """`values` is `(B, L, ...)`. `mask` is `(B, L)`, and True where a row has a value. `lengths` is `(B,)` int64.

    With `seq_dim`, `L` stands at that dimension of the rows. `column[i]` is a view of a row without its padding.
    """

    values: torch.Tensor
    mask: torch.Tensor
    lengths: torch.Tensor
    _sizes: list[int]  # `lengths`, on the host
    _absent: set[int]
    _dim: int
    _left: bool

    def __len__(self) -> int:
        return len(self._sizes)

    def __repr__(self) -> str:
        return f"Padded(shape={tuple(self.values.shape)}, dtype={self.values.dtype}, device={self.values.device})"

    def _row(self, row: int) -> torch.Tensor | None:
        if row in self._absent:
            return None
        size = self._sizes[row]
        return self.values[row].narrow(self._dim, self.mask.shape[1] - size if self._left else 0, size)


class Packed(Rows):
    """`values` is `(T, ...)`: the rows end to end, then any padding. Row `i` is `cu_seqlens[i]:cu_seqlens[i + 1]`.

    `cu_seqlens` is int32 and `max_seqlen` an int. With `seq_dim`, `T` stands at that dimension.
    """

    def __init__(
        self, values: torch.Tensor, cu_seqlens: torch.Tensor, sizes: list[int], absent: set[int], dim: int
    ) -> None:
        self.values = values
        self.cu_seqlens = cu_seqlens
        self.max_seqlen: int = max(sizes, default=0)
        self._bounds = list(accumulate(sizes, initial=0))  # `cu_seqlens`, on the host
        self._absent = absent
        self._dim = dim

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __repr__(self) -> str:
        values = self.values
        return f"Packed(rows={len(self)}, shape={tuple(values.shape)}, dtype={values.dtype}, device={values.device})"

    def _row(self, row: int) -> torch.Tensor | None:
        start, end = self._bounds[row : row + 2]
        return None if row in self._absent else self.values.narrow(self._dim, start, end - start)
