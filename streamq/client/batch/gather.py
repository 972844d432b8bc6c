"""A batch made of rows of other batches: a mini-batch, or a scan's, whose samples need not have the same fields."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from typing import Any, Protocol

import torch
from msgspec.structs import replace

from streamq.client.batch.dense import Packed, Padded
from streamq.client.batch.ragged import Ragged, Rows, SharedRagged
from streamq.protocol import messages as p
from streamq.units.dtypes import dtype_named
from streamq.units.format import Kind


class Part(Protocol):
    """What is needed of the batch that a row comes from."""

    _contents: Any

    def __contains__(self, name: Any) -> bool: ...

    def _column(self, name: Any) -> Any: ...

    def _valid(self, name: Any) -> list[bool]: ...

    def _ranges(self, name: Any) -> list[Any] | None: ...


Row = tuple[Part, int]


def values_of(rows: Sequence[Row], name: Any) -> list[Any]:
    """Each row's value, or None."""
    parts = {part: (part._column(name), part._valid(name)) for part in dict(rows) if name in part}
    return [parts[part][0][row] if part in parts and parts[part][1][row] else None for part, row in rows]


class Gathered:
    """It stands in for `Contents`. `types` gives the kind and dtype of a field that none of the rows has."""

    def __init__(
        self, rows: Sequence[Row], fields: Iterable[Any], types: Mapping[Any, tuple[int, str]], parent: Part | None
    ) -> None:
        self.rows = rows
        self.columns = dict.fromkeys(fields)
        self._types = types
        plans = {part: part._contents.plan for part in dict(rows)}
        self._only = next(iter(plans)) if len(plans) == 1 else parent
        self._picked = [row for _, row in rows]
        self.paths = tuple(choice for part in plans for choice in part._contents.paths)
        chunks: dict[Row, list[p.Chunked]] = {}
        for part, plan in plans.items():
            for entry in plan.chunks:
                chunks.setdefault((part, entry.at), []).append(entry)
        self.plan: p.Plan = replace(
            p.Plan(0, [], [], [], [], [], [], []) if parent is None else parent._contents.plan,
            keys=[plans[part].keys[row] for part, row in rows],
            tags=[plans[part].tags[row] for part, row in rows],
            versions=[plans[part].versions[row] for part, row in rows],
            chunks=[replace(entry, at=at) for at, row in enumerate(rows) for entry in chunks.get(row, ())],
        )
        self.indexes: dict[Any, list[int]] = {}
        for name, index in self._only._contents.indexes.items() if self._only is not None else ():
            numbers: dict[int, int] = {}
            self.indexes[name] = [numbers.setdefault(index[row], len(numbers)) for row in self._picked]

    def valid(self, name: Any) -> list[bool]:
        parts = {part: part._valid(name) for part in dict(self.rows) if name in part}
        return [part in parts and parts[part][row] for part, row in self.rows]

    def build(self, name: Any) -> torch.Tensor | Rows | list[Any]:
        if self._only is not None and name in self._only and self._keeps_its_type(column := self._only._column(name)):
            return _pick(column, self._picked, self.indexes.get(name))
        values = values_of(self.rows, name)
        columns = [part._column(name) for part in dict(self.rows) if name in part and any(part._valid(name))]
        found = {_type_of(column) for column in columns}
        if not found and (known := self._types.get(name)) is not None and known[0] in (Kind.RAGGED, Kind.SCALAR):
            found = {(Kind(known[0]), dtype_named(known[1]))}
        kind, dtype = found.pop() if len(found) == 1 else (Kind.OBJECT, None)
        if dtype is None:
            return values
        if kind == Kind.RAGGED:
            return Ragged._of(values, torch.empty(0, dtype=dtype, device="cpu"))
        filler = torch.tensor(float("nan") if dtype.is_floating_point else 0, device="cpu").to(dtype)
        stacked = filler.new_empty(len(values))
        return torch.stack([filler if value is None else value for value in values], out=stacked)

    def _keeps_its_type(self, column: Any) -> bool:
        """A list of None alone may stand for a field of tensors."""
        return not self._types or not isinstance(column, list) or any(value is not None for value in column)


def _type_of(column: Any) -> tuple[Kind, torch.dtype | None]:
    if isinstance(column, Ragged):
        return Kind.RAGGED, column.dtype
    return (Kind.SCALAR, column.dtype) if isinstance(column, torch.Tensor) else (Kind.OBJECT, None)


def _pick(column: Any, rows: list[int], index: list[int] | None) -> torch.Tensor | Rows | list[Any]:
    """Rows that are neighbours give views."""
    first = rows[0] if rows else 0
    run = slice(first, first + len(rows)) if rows == list(range(first, first + len(rows))) else None
    if isinstance(column, list):
        return [column[row] for row in rows]
    if isinstance(column, torch.Tensor):
        return _take(column, run or rows)
    if isinstance(column, SharedRagged) and index is not None:
        whole = Ragged._of([column[row] for row in rows], column._segments[0])
        once = dict(zip(index, rows, strict=True)).values()
        distinct = Ragged._of([column[row] for row in once], column._segments[0])
        return SharedRagged(distinct, index, whole.offsets, whole._bounds, whole._shapes)
    if isinstance(column, Ragged):
        if run is None or len(column._segments) > 1:
            return Ragged._of([column[row] for row in rows], column._segments[0])
        start, end = column._bounds[run.start], column._bounds[run.stop]
        bounds = [bound - start for bound in column._bounds[run.start : run.stop + 1]]
        shapes = {row - first: column._shapes[row] for row in rows if row in column._shapes}
        return Ragged([column._segments[0][start:end]], column.offsets[first : run.stop + 1] - start, bounds, shapes)
    absent = {at for at, row in enumerate(rows) if row in column._absent}
    if isinstance(column, Padded):
        values, mask, lengths = (_take(each, run or rows) for each in (column.values, column.mask, column.lengths))
        return Padded(values, mask, lengths, [column._sizes[row] for row in rows], absent, column._dim, column._left)
    bounds, dim = column._bounds, column._dim
    sizes = [bounds[row + 1] - bounds[row] for row in rows]
    if run is None:
        values = torch.cat([column.values.narrow(dim, bounds[r], n) for r, n in zip(rows, sizes, strict=True)], dim)
    else:
        values = column.values.narrow(dim, bounds[first], sum(sizes))
    return Packed(values, column.cu_seqlens.new_tensor(list(accumulate(sizes, initial=0))), sizes, absent, dim)


def _take(tensor: torch.Tensor, rows: slice | list[int]) -> torch.Tensor:
    if isinstance(rows, slice):
        return tensor[rows]
    return tensor.index_select(0, torch.tensor(rows, dtype=torch.int64, device=tensor.device))
