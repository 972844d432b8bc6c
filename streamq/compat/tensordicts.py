"""Between TensorDicts, in the shapes that TransferQueue takes and gives, and streamq's columns."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any

import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict, TensorDictBase

from streamq import Ragged
from streamq.compat import containers
from streamq.errors import SchemaError, UsageError
from streamq.inner.columns import CODEC, Contents, as_columns, captured, flat_lengths, has_none, rows_in
from streamq.units.copying import OneThread
from streamq.units.values import Encoded

Parser = Callable[[Any], Any]
_RAGGED_LAST = frozenset({"position_ids"})  # M-RoPE's rows are (4, L), and veRL takes L for the ragged dimension


def from_tensordict(data: TensorDictBase, rows: int, parser: Parser | None = None) -> dict[str, Any]:
    """What `Tables.put` takes: the fields of a lone row, or else columns. Call it in the thread that made the data."""
    if not isinstance(data, TensorDictBase):
        raise UsageError(f"the fields must be a TensorDict, not a {type(data).__qualname__}")
    if data.batch_size[:1] != (rows,):
        raise UsageError(f"there are {rows} keys, but the fields have the batch size {list(data.batch_size)}")
    given = dict(data.items()) if parser is None else _parsed(dict(data.items()), parser)
    columns = {name: _column(name, column, rows) for name, column in given.items()}
    if rows == 1:
        return captured({name: column[0] for name, column in columns.items()}, columns=False)
    return captured(columns, columns=True)


def from_mapping(fields: Mapping[str, Any], parser: Parser | None) -> dict[str, Any]:
    """One row's values, by name."""
    row = {name: value.data if type(value) is NonTensorData else value for name, value in fields.items()}
    if any(isinstance(value, torch.Tensor) and value.is_nested for value in row.values()):
        raise UsageError("a nested tensor holds several rows: put it with kv_batch_put")
    if parser is None:
        return captured(row, columns=False)
    columns = {name: v[None] if isinstance(v, torch.Tensor) else containers.stack([v]) for name, v in row.items()}
    return from_tensordict(containers.tensordict(columns, 1), 1, parser)


def _parsed(columns: dict[str, Any], parser: Parser) -> dict[str, Any]:
    if not callable(parser):
        raise UsageError(f"data_parser must be callable, not a {type(parser).__qualname__}")
    parsed = parser({name: containers.rows_of(c) if _is_nested(c) else c for name, c in columns.items()})
    if not isinstance(parsed, dict) or parsed.keys() != columns.keys():
        raise UsageError(f"data_parser must return a dict of the fields that it was given: {sorted(columns)}")
    return parsed


def _is_nested(column: Any) -> bool:
    return isinstance(column, torch.Tensor) and column.is_nested


def _column(name: str, column: Any, rows: int) -> Any:
    if type(column) is NonTensorStack:
        column = containers.values_of(column)
    elif _is_nested(column):
        column = containers.rows_of(column)
        if len(column) == rows:
            return column
    elif type(column) is torch.Tensor and column.shape[:1] == (rows,):
        return column
    if type(column) is not list or len(column) != rows:
        column = as_columns({name: column}, rows)[name]
    if rows == 1 or type(column) is not list or _is_uniform(column):
        return column
    try:
        return [Encoded(CODEC.encode(value)) for value in column]
    except SchemaError as error:
        raise SchemaError(f"cannot put field {name!r}: {error}") from None


def _is_uniform(values: list[Any]) -> bool:
    """Whether the values can be stored as one column: none is a tensor, or all are tensors of one kind."""
    if not any(issubclass(kind, torch.Tensor) for kind in set(map(type, values))):
        return True
    return len({(v.dtype, not v.ndim) if isinstance(v, torch.Tensor) else None for v in values if v is not None}) == 1


def to_tensordict(contents: Contents, mixed: Mapping[str, list[Any]]) -> TensorDict:
    """Columns in the order of their names. `mixed` has the rows of those that could not be read as one."""
    columns = {name: _built(contents, name) for name in contents.columns}
    columns.update({name: _packed(name, rows) for name, rows in mixed.items()})
    return containers.tensordict(dict(sorted(columns.items())), len(contents.plan.keys) if columns else 0)


def _built(contents: Contents, name: str) -> Any:
    if has_none(contents, name):
        return containers.stack(rows_in(contents, name))
    built = contents.build(name)
    if not isinstance(built, Ragged):
        return _packed(name, built) if isinstance(built, list) else built
    if (lengths := flat_lengths(built)) is not None:
        return containers.jagged(built.values, built.offsets, lengths, 0)
    shapes: Any = built.shapes
    if _ragged_dim(name, shapes) != 0:
        return _packed(name, list(built))
    lengths = [shape[0] for shape in shapes]
    return containers.jagged(built.values.view(sum(lengths), *shapes[0][1:]), _offsets(lengths), lengths, 0)


def _packed(name: str, rows: list[Any]) -> Any:
    if not all(isinstance(row, torch.Tensor) for row in rows) or len({(row.dtype, row.ndim) for row in rows}) > 1:
        return containers.stack(rows)
    with OneThread():
        if not rows[0].ndim:
            return torch.stack(rows)
        if (dim := _ragged_dim(name, [row.shape for row in rows])) is None:
            return torch.nested.as_nested_tensor(rows, layout=torch.strided)
        lengths = [row.shape[dim] for row in rows]
        return containers.jagged(torch.cat(rows, dim), _offsets(lengths), lengths, dim)


def _ragged_dim(name: str, shapes: Sequence[Sequence[int]]) -> int | None:
    """None if no jagged tensor can hold these rows."""
    if len(set(map(len, shapes))) > 1:
        return None
    ragged = [dim for dim, sizes in enumerate(zip(*shapes, strict=True)) if len(set(sizes)) > 1]
    if not ragged:
        return len(shapes[0]) - 1 if name in _RAGGED_LAST else 0
    return ragged[0] if len(ragged) == 1 else None


def _offsets(lengths: Sequence[int]) -> torch.Tensor:
    return torch.tensor(list(accumulate(lengths, initial=0)), device="cpu")
