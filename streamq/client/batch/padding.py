"""Padded and packed columns. Padding is one more span among the rows', so any path lands them in their final form."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from streamq.client.batch.dense import Packed, Padded
from streamq.client.batch.locate.leaves import Span
from streamq.client.batch.padding_options import INT32_MAX, Layout
from streamq.client.batch.ranges import CutArrays, Cutting, CutValues
from streamq.client.batch.resolve import Cutter, TensorAt, Tensors, Values, literal
from streamq.errors import CapacityError, ProtocolError, SchemaError, name_some
from streamq.protocol.messages import Plan
from streamq.sizes import KiB, round_up
from streamq.units.dtypes import dtype_named
from streamq.units.format import ARRAYS, Kind
from streamq.units.lowering import Code
from streamq.units.raising import LeafRef
from streamq.units.values import tensor_bytes

_FILLER_BYTES = 256 * KiB


class _Laid(Tensors):
    """A ragged column, rearranged. A row is `outer` runs of `length * inner` elements, which padding keeps apart."""

    __slots__ = ("_after", "_before", "_inner", "_layout", "_lengths", "_name", "_outer", "_padding", "_width")

    def __init__(self, name: str, column: Tensors, layout: Layout, keys: list[str]) -> None:
        super().__init__(column.dtype)
        self._name, self._layout, self.shapes, self.ranges = name, layout, column.shapes, column.ranges
        self._measure(column.row_shapes(), keys)
        self._outer, self._inner = math.prod(self._before), math.prod(self._after) * self.dtype.itemsize
        self._padding = _padding(name, self.dtype, layout.pad_value)
        cutter = Cutter(column.row_spans())
        (self._lay_padded if layout.layout == "padded" else self._lay_packed)(cutter, keys)
        self.nbytes = sum(span[2] for span in self.spans)

    def build(self, tensor_at: TensorAt) -> Padded | Packed:
        rows, lengths, dim = len(self._lengths), self._lengths, len(self._before)
        values = tensor_at(self.at, self.nbytes, self.dtype)
        absent = {row for row, shape in self.shapes.items() if shape is None}
        if self._layout.layout == "packed":
            cu_seqlens = tensor_at(self.tables_at, 4 * (rows + 1), torch.int32)
            return Packed(values.view(*self._before, self._width, *self._after), cu_seqlens, lengths, absent, dim)
        return Padded(
            values.view(rows, *self._before, self._width, *self._after),
            tensor_at(self.tables_at + 8 * rows, rows * self._width, torch.bool).view(rows, self._width),
            tensor_at(self.tables_at, 8 * rows, torch.int64),
            lengths,
            absent,
            dim,
            self._layout.pad_side == "left",
        )

    def _measure(self, shapes: list[Sequence[int] | None], keys: list[str]) -> None:
        seq_dim = self._layout.seq_dim
        around: dict[tuple[tuple[int, ...], tuple[int, ...]], str] = {}
        self._lengths = [0] * len(shapes)
        for row, shape in enumerate(shapes):
            if shape is None:
                continue
            if not -len(shape) <= seq_dim < len(shape):
                raise SchemaError(
                    f"field {self._name!r} of {keys[row]!r} has the shape {tuple(shape)}, so no seq_dim={seq_dim}",
                    [keys[row]],
                )
            dim = seq_dim % len(shape)
            self._lengths[row] = shape[dim]
            around.setdefault((tuple(shape[:dim]), tuple(shape[dim + 1 :])), keys[row])
        if len(around) > 1:
            raise SchemaError(
                f"field {self._name!r} cannot be {self._layout.layout}, as {name_some(list(around.values()))} differ "
                f"in more than their dimension {seq_dim}: name the one that varies with seq_dim=, or leave it ragged",
                list(around.values()),
            )
        self._before, self._after = next(iter(around), ((), ()))

    def _lay_padded(self, cutter: Cutter, keys: list[str]) -> None:
        layout, lengths, inner = self._layout, self._lengths, self._inner
        self._width = width = layout.pad_to or round_up(max(lengths, default=0), layout.pad_multiple)
        if over := [key for key, length in zip(keys, lengths, strict=True) if length > width]:
            raise CapacityError(
                f"field {self._name!r} of {name_some(over)} is up to {max(lengths)} long, over pad_to={width}, and "
                "nothing is cut short: consume with a larger pad_to, or delete those samples",
                over,
            )
        left, spans = layout.pad_side == "left", self.spans
        for length in lengths:
            padding = self._padding((width - length) * inner)
            for _ in range(self._outer):
                spans += padding + cutter.take(length * inner) if left else cutter.take(length * inner) + padding
        sizes, positions = np.array(lengths, np.int64), np.arange(width, dtype=np.int32)
        mask = (positions[::-1] if left else positions) < sizes.astype(np.int32)[:, None]
        self.tables = sizes.tobytes() + mask.tobytes()

    def _lay_packed(self, cutter: Cutter, keys: list[str]) -> None:
        layout, lengths, inner = self._layout, self._lengths, self._inner
        total = sum(lengths)
        self._width = layout.pad_to or round_up(total, layout.pad_multiple)
        if total > min(self._width, INT32_MAX):
            limit = "what int32 cu_seqlens can count" if layout.pad_to is None else f"pad_to={layout.pad_to}"
            raise CapacityError(
                f"field {self._name!r} of {len(keys)} samples is {total} long when packed, over {limit}: ask for "
                "fewer samples, or bound the batch with max_tokens",
                keys,
            )
        padding = self._padding((self._width - total) * inner)
        if self._outer == 1:
            self.spans = cutter.take(total * inner) + padding
        else:
            runs = [[cutter.take(length * inner) for _ in range(self._outer)] for length in lengths]
            for index in range(self._outer):
                self.spans += [span for row in runs for span in row[index]] + padding
        self.tables = np.array(list(accumulate(lengths, initial=0)), np.int32).tobytes()


def _padding(name: str, dtype: torch.dtype, value: float) -> Callable[[int], list[Span]]:
    pad = _filler(name, dtype, value, repr(value))
    return lambda nbytes: [pad] * (nbytes // _FILLER_BYTES) + [(pad[0], 0, rest := nbytes % _FILLER_BYTES)] * bool(rest)


@lru_cache(maxsize=32)
def _filler(name: str, dtype: torch.dtype, value: float, spelling: str) -> Span:
    """`spelling` keeps 0.0 and -0.0 apart in the cache. A float may be rounded, but no value may become another."""
    try:
        element = torch.tensor([value], dtype=torch.int64 if isinstance(value, int) else torch.float64, device="cpu")
        element = element.to(dtype)
        got = element.item()
        if dtype.is_floating_point or dtype.is_complex:
            fits = abs(value) <= torch.finfo(dtype).max if math.isfinite(value) else repr(got.real) == repr(value)
        else:
            fits = got == value
    except (RuntimeError, ValueError, OverflowError):
        fits = False
    if not fits:
        raise SchemaError(f"field {name!r} holds {dtype}, which has no pad_value={spelling}: give one for each field")
    return literal(tensor_bytes(element).numpy().tobytes() * (_FILLER_BYTES // dtype.itemsize))


def _as_tensors(name: str, column: Values, keys: list[str]) -> Values | Tensors:
    """A column of NumPy arrays, as if they had been put as tensors. One of None alone has no dtype, and stays."""
    spans, shapes, dtypes = list[Span](), dict[int, Sequence[int] | None](), dict[Any, str]()
    for row, cells in enumerate(column.outlined_cells(len(keys))):
        shapes[row] = None
        for cell, part in (each for each in cells if each[1] is not None):
            if type(part) is LeafRef and part.code == Code.ARRAY:
                dtype, span = np.lib.format.descr_to_dtype(part.dtype), column.leafy[cell].leaves[part.number][0]
            elif type(part) is np.ndarray:
                dtype, span = part.dtype, literal(part.tobytes())
            else:
                return column
            if not part.shape or span[2] != math.prod(part.shape) * dtype.itemsize:
                raise ProtocolError(f"malformed unit: a shape of field {name!r} does not fit its bytes")
            dtypes.setdefault(dtype, keys[row])
            spans += [span] * bool(span[2])
            shapes[row] = ((shapes[row] or [0])[0] + part.shape[0], *part.shape[1:])
    if len(dtypes) > 1 or not all(dtype.isnative for dtype in dtypes):
        raise SchemaError(
            f"field {name!r} cannot be laid out, as it has arrays of {sorted(map(str, dtypes))}: declare one dtype "
            "with stream(schema=)",
            list(dtypes.values()),
        )
    if not dtypes:
        return column
    tensors = Tensors(dtype_named(next(iter(dtypes)).name))
    tensors.spans, tensors.shapes = spans, shapes
    tensors.bounds = list(accumulate((math.prod(shape or [0]) for shape in shapes.values()), initial=0))
    return tensors


def lay_out(
    plan: Plan, columns: dict[str, Values | Tensors], layouts: Mapping[str, Layout], indexes: dict[str, list[int]]
) -> None:
    """Cut and rearrange the columns. `indexes` is as in `Contents`."""
    blank = {name for name, kind, _ in plan.columns if kind == Kind.NONE}
    arrays = {name for name, _, dtype in plan.columns if dtype == ARRAYS}
    for name, layout in layouts.items():
        if (column := columns.get(name)) is None:
            continue
        stays_ragged = layout.layout == "ragged"
        if name in arrays and isinstance(column, Values):
            with contextlib.suppress(*[SchemaError] * stays_ragged):  # arrays of several dtypes are cut as values
                column = _as_tensors(name, column, plan.keys)
        if layout.cut is not None:
            cutting, index = Cutting(name, plan, layout), indexes.pop(name, None)
            if isinstance(column, Values):
                columns[name] = CutValues(column, cutting)
            else:
                column, indexes[name] = cutting.tensors(column, index, _padding(name, column.dtype, layout.pad_value))
                columns[name] = CutArrays(column) if isinstance(columns[name], Values) and stays_ragged else column
            layout = cutting.layout
        if stays_ragged or name in blank:
            continue
        if isinstance(column, Tensors) and column.bounds is not None:
            columns[name] = _Laid(name, column, layout, plan.keys)
        elif layout.named and not column.is_blank:
            raise SchemaError(f"field {name!r} cannot be {layout.layout}: it does not hold tensors of rank 1 and up")
