"""Cuts each row of a column down to some ranges of one dimension. Tensors are cut as spans, before anything moves."""

from __future__ import annotations

import math
from array import array
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from streamq.client.batch.chunks import SharedTensors, join
from streamq.client.batch.locate.leaves import Span
from streamq.client.batch.padding_options import Layout
from streamq.client.batch.resolve import Cutter, LeafyRow, Tensors, Values
from streamq.client.batch.splits import Ranges
from streamq.errors import SchemaError
from streamq.protocol.messages import Plan
from streamq.units.raising import bytes_in
from streamq.units.values import ValueCodec

_SEQUENCES = (list, tuple, str, bytes, bytearray, np.ndarray, torch.Tensor)


class Cutting:
    """Of one field, whose `layout` has a `cut`."""

    def __init__(self, name: str, plan: Plan, layout: Layout) -> None:
        self.layout = layout  # once the rows are cut, that of what is left
        self._name, self._keys = name, plan.keys
        self._left_out = {entry.at: entry.left_out for entry in plan.chunks if entry.column == name}

    def tensors(
        self, column: Tensors, index: list[int] | None, padding: Callable[[int], list[Span]]
    ) -> tuple[Tensors, list[int]]:
        """With each row's index among the distinct values: rows that shared one still do, if they are cut alike."""
        if column.bounds is None:
            raise SchemaError(f"field {self._name!r} holds 0-d tensors, which have no ranges")
        shapes, dim, itemsize = column.row_shapes(), self.layout.seq_dim, column.dtype.itemsize
        for key, shape in zip(self._keys, shapes, strict=True):
            if shape is not None and not -len(shape) <= dim < len(shape):
                raise SchemaError(f"field {self._name!r} of {key!r} is {tuple(shape)}, so no seq_dim={dim}", [key])
        ranges = self._choose([0 if shape is None else shape[dim] for shape in shapes])
        cut, cutter, numbers = Tensors(column.dtype), Cutter(column.row_spans()), dict[object, int]()
        new_index = [numbers.setdefault(x, len(numbers)) for x in zip(index or range(len(shapes)), ranges, strict=True)]
        for row, shape in enumerate(shapes):
            if new_index[row] < len(cut.shapes) or shape is None:
                cutter.take(0 if shape is None else math.prod(shape) * itemsize)
                cut.shapes.setdefault(new_index[row], None)
                continue
            before, length, after = shape[: dim % len(shape)], shape[dim], shape[dim % len(shape) + 1 :]
            inner, windows = math.prod(after) * itemsize, self._windows(row, ranges[row])
            for _ in range(math.prod(before)):
                done = 0
                for window in windows:
                    start = min(max(window.start, done), length)
                    stop = min(max(window.stop, start), length)
                    cutter.take((start - done) * inner)
                    cut.spans += cutter.take((stop - start) * inner)
                    cut.spans += padding(lacking * inner) if (lacking := len(window) - (stop - start)) else ()
                    done = stop
                cutter.take((length - done) * inner)
            cut.shapes[new_index[row]] = (*before, sum(map(len, windows)), *after)
        sizes = (0 if shape is None else math.prod(shape) for shape in cut.shapes.values())
        cut.bounds = list(accumulate(sizes, initial=0))
        cut.nbytes, cut.tables = cut.bounds[-1] * itemsize, array("q", cut.bounds).tobytes()
        cut = SharedTensors(cut, new_index) if len(numbers) < len(shapes) else cut
        cut.ranges = ranges
        return cut, new_index

    def values(self, values: list[Any]) -> tuple[list[Any], list[Ranges]]:
        """Nothing can pad these, so they have only what is real of their ranges."""
        for key, value in zip(self._keys, values, strict=True):
            if value is not None and not (isinstance(value, _SEQUENCES) and getattr(value, "ndim", 1) > 0):
                what = f"field {self._name!r} of {key!r} is a {type(value).__name__}"
                raise SchemaError(f"{what}, which has no first dimension to take a range of", [key])
        cut, ranges = list[Any](), self._choose([0 if value is None else len(value) for value in values])
        for row, value in enumerate(values):
            parts = [] if value is None else [value[x.start : x.stop] for x in self._windows(row, ranges[row])]
            cut.append(torch.cat(parts) if isinstance(value, torch.Tensor) else join(parts))
        return cut, ranges

    def _choose(self, lengths: Sequence[int]) -> list[Ranges]:
        assert self.layout.cut is not None
        whole = [length + sum(self._left_out.get(row, ())) for row, length in enumerate(lengths)]
        windows, self.layout = self.layout.cut(self._name, self._keys, whole, self.layout)
        return list(map(Ranges, whole, windows))

    def _windows(self, row: int, ranges: Ranges) -> Sequence[range]:
        """In what the plan has of the row."""
        shift = self._left_out.get(row, (0, 0))[0]
        return [range(max(each.start - shift, 0), max(each.stop - shift, 0)) for each in ranges.ranges]


class CutValues(Values):
    """Python values are cut once they have landed and been decoded."""

    __slots__ = ("_cutting", "_whole", "ranges")

    def __init__(self, whole: Values, cutting: Cutting) -> None:
        self._whole, self._cutting, self.leafy = whole, cutting, whole.leafy

    def decode(self, codec: ValueCodec, rows: int) -> list[Any]:
        values, self.ranges = self._cutting.values(self._whole.decode(codec, rows))
        return values


class CutArrays(Values):
    """NumPy arrays that were cut as tensors. Their spans land as leaves do, in memory of their own."""

    __slots__ = ("_dtype", "_shapes", "ranges")

    def __init__(self, cut: Tensors) -> None:
        self._shapes, self.ranges = cut.row_shapes(), cut.ranges
        self._dtype = torch.empty(0, dtype=cut.dtype, device="cpu").numpy().dtype
        cutter, sizes = Cutter(cut.row_spans()), (math.prod(shape or [0]) for shape in self._shapes)
        spans = (cutter.take(size * cut.dtype.itemsize) for size in sizes)
        self.leafy = {row: LeafyRow(b"", [(span, "uint8") for span in some]) for row, some in enumerate(spans)}

    def decode(self, codec: ValueCodec, rows: int) -> list[Any]:
        return [None if shape is None else self._array(row).reshape(shape) for row, shape in enumerate(self._shapes)]

    def _array(self, row: int) -> np.ndarray:
        landed: list[Any] = [leaf for _, leaf in sorted(self.leafy[row].landed.items())]
        parts = [bytes_in(memory, at, nbytes).view(self._dtype) for memory, at, nbytes in landed]
        return join(parts) if parts else np.empty(0, self._dtype)
