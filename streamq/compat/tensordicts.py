"""Between TensorDicts, in the shapes that TransferQueue takes and gives, and streamq's columns."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict, TensorDictBase

from streamq import Ragged
from streamq.compat import containers
from streamq.errors import SchemaError, UsageError
from streamq.inner.columns import (
    CODEC,
    CollectorPaused,
    Contents,
    as_columns,
    captured,
    flat_lengths,
    has_none,
    host_copy,
    rows_in,
)
from streamq.threads import thread_pool
from streamq.units.copying import OneThread

Parser = Callable[[Any], Any]
_RAGGED_LAST = frozenset({"position_ids"})  # M-RoPE's rows are (4, L), and veRL takes L for the ragged dimension


def from_tensordict(data: TensorDictBase, rows: int, parser: Parser | None = None) -> dict[str, Any]:
    """What `Tables.put` takes: the fields of a lone row, or else columns. Call it in the thread that made the data."""
    _check_batch(data, rows)
    given = data.items() if parser is None else _parsed(dict(data.items()), rows, parser).items()
    if rows == 1:
        return captured({name: _only_row(name, column) for name, column in given}, columns=False)
    return captured({name: _column(name, column, rows) for name, column in given}, columns=True)


def _check_batch(data: TensorDictBase, rows: int) -> None:
    if not isinstance(data, TensorDictBase):
        raise UsageError(f"the fields must be a TensorDict, not a {type(data).__qualname__}")
    if data.batch_size[:1] != (rows,):
        raise UsageError(f"there are {rows} keys, but the fields have the batch size {list(data.batch_size)}")


def to_rows(data: TensorDictBase, rows: int) -> dict[str, list[Any]]:
    """Each field's values, as copies on the CPU. Call it in the thread that made the data."""
    _check_batch(data, rows)
    return copied_rows({name: list(_rows(name, column, rows)) for name, column in data.items()})


def copied_rows(columns: Mapping[str, list[Any]]) -> dict[str, list[Any]]:
    return {name: list(map(_copied, column)) for name, column in columns.items()}


def from_rows(columns: Mapping[str, list[Any]], rows: int) -> dict[str, Any]:
    return captured({name: _column(name, column, rows) for name, column in columns.items()}, columns=True)


def unwrapped(fields: Mapping[str, Any]) -> dict[str, Any]:
    """One row's values, by name."""
    row = {name: value.data if type(value) is NonTensorData else value for name, value in fields.items()}
    if any(isinstance(value, torch.Tensor) and value.is_nested for value in row.values()):
        raise UsageError("a nested tensor holds several rows: use kv_batch_put or kv_batch_update")
    return row


def from_mapping(fields: Mapping[str, Any], parser: Parser | None) -> dict[str, Any]:
    row = unwrapped(fields)
    if parser is None:
        return captured(row, columns=False)
    columns = {name: v[None] if isinstance(v, torch.Tensor) else containers.stack([v]) for name, v in row.items()}
    return from_tensordict(containers.tensordict(columns, 1), 1, parser)


def _parsed(columns: dict[str, Any], rows: int, parser: Parser) -> dict[str, Any]:
    """As in a storage unit, the parser has its own copy of the data, on the CPU, and a thread with no event loop."""
    if not callable(parser):
        raise UsageError(f"data_parser must be callable, not a {type(parser).__qualname__}")
    given = {name: _copied(_for_parser(name, column, rows)) for name, column in columns.items()}
    with thread_pool("parser") as thread:
        parsed = thread.submit(parser, given).result()
    if not isinstance(parsed, dict) or parsed.keys() != columns.keys():
        raise UsageError(f"data_parser must return a dict of the fields that it was given: {sorted(columns)}")
    return parsed


def _for_parser(name: str, column: Any, rows: int) -> Any:
    if _has_rows(column, rows):
        return column.data
    return column if type(column) is TensorDict else _rows(name, column, rows)


def _copied(value: Any) -> Any:
    if type(value) is list and any(isinstance(row, torch.Tensor) for row in value):
        return list(map(_copied, value))
    return host_copy(value)


def _is_nested(column: Any) -> bool:
    return isinstance(column, torch.Tensor) and column.is_nested


def _has_rows(column: Any, rows: int) -> bool:
    """TensorDict takes an array of strings for one value that all rows share. TransferQueue gives each row an item."""
    data = column.data if type(column) is NonTensorData else None
    return (isinstance(data, list) or (isinstance(data, np.ndarray) and data.ndim > 0)) and len(data) == rows


def _rows(name: str, column: Any, rows: int) -> Any:
    """A dense tensor, or a list."""
    if isinstance(column, NonTensorStack):
        column = containers.values_of(column)
    elif _is_nested(column):
        column = containers.rows_of(column)
    elif _has_rows(column, rows):
        column = column.data
    elif type(column) is torch.Tensor and column.shape[:1] == (rows,):
        return column
    return column if type(column) is list and len(column) == rows else as_columns({name: column}, rows)[name]


def _only_row(name: str, column: Any) -> Any:
    """Each trajectory passes here once for each field, so the two common kinds come first."""
    if (kind := type(column)) is torch.Tensor:
        if not column.is_nested and column.ndim and column.shape[0] == 1:
            return column[0]
    elif kind is NonTensorStack and len(values := containers.values_of(column)) == 1:
        return values[0]
    return _rows(name, column, 1)[0]


def _column(name: str, column: Any, rows: int) -> Any:
    if _is_nested(column):
        return _rows(name, column, rows)
    column = _rows(name, column, rows)
    if type(column) is not list or _is_uniform(column):
        return column
    try:
        return list(map(CODEC.split, column))
    except SchemaError as error:
        raise SchemaError(f"cannot put field {name!r}: {error}") from None


def _is_uniform(values: list[Any]) -> bool:
    """Whether the values can be stored as one column: none is a tensor, or all are tensors of one kind."""
    if not any(issubclass(kind, torch.Tensor) for kind in set(map(type, values))):
        return True
    return len({(v.dtype, not v.ndim) if isinstance(v, torch.Tensor) else None for v in values if v is not None}) == 1


def to_tensordict(contents: Contents, mixed: Mapping[str, list[Any]], dense: bool = False) -> TensorDict:
    """Columns in the order of their names. `mixed` has the rows of those that could not be read as one.

    With `dense`, rows of equal shape make a plain tensor, and not a jagged one.
    """
    with CollectorPaused():
        columns = {name: _built(contents, name, dense) for name in contents.columns}
    columns.update({name: _packed(name, rows, dense) for name, rows in mixed.items()})
    return containers.tensordict(dict(sorted(columns.items())), len(contents.plan.keys) if columns else 0)


def packed(columns: Mapping[str, list[Any]], rows: int, dense: bool) -> TensorDict:
    """What `to_tensordict` would give, had these values been stored."""
    return containers.tensordict({name: _packed(name, columns[name], dense) for name in sorted(columns)}, rows)


def in_slices(data: TensorDict, slices: Sequence[slice]) -> list[TensorDict]:
    """torch cannot slice a nested tensor by rows."""
    nested = {name: containers.rows_of(column) for name, column in data.items() if _is_nested(column)}
    others = data.exclude(*nested)
    return [others[at].update({name: _packed(name, rows[at], False) for name, rows in nested.items()}) for at in slices]


def _built(contents: Contents, name: str, dense: bool) -> Any:
    if has_none(contents, name):
        return containers.stack(rows_in(contents, name))
    built = contents.build(name)
    if not isinstance(built, Ragged):
        return _packed(name, built, dense) if isinstance(built, list) else built
    if (lengths := flat_lengths(built)) is not None and not (dense and len(set(lengths)) == 1):
        return containers.jagged(built.values, built.offsets, lengths, 0)
    shapes: Any = built.shapes
    if dense and len(set(map(tuple, shapes))) == 1:
        return built.values.view(len(built), *shapes[0])
    if _ragged_dim(name, shapes) != 0:
        return _packed(name, list(built), dense)
    lengths = [shape[0] for shape in shapes]
    return containers.jagged(built.values.view(sum(lengths), *shapes[0][1:]), _offsets(lengths), lengths, 0)


def _packed(name: str, rows: list[Any], dense: bool) -> Any:
    if not all(isinstance(row, torch.Tensor) for row in rows) or len({row.ndim for row in rows}) > 1:
        return containers.stack(rows)
    with OneThread():
        if len(dtypes := {row.dtype for row in rows}) > 1:
            rows = _widened(name, rows, dtypes)
        if not rows[0].ndim or (dense and len({row.shape for row in rows}) == 1):
            return torch.stack(rows)
        if (dim := _ragged_dim(name, [row.shape for row in rows])) is None:
            return torch.nested.as_nested_tensor(rows, layout=torch.strided)
        lengths = [row.shape[dim] for row in rows]
        return containers.jagged(torch.cat(rows, dim), _offsets(lengths), lengths, dim)


def _widened(name: str, rows: list[torch.Tensor], dtypes: set[torch.dtype]) -> list[torch.Tensor]:
    """The rows in one dtype, which must hold every value exactly."""
    with contextlib.suppress(RuntimeError):  # torch promotes only some pairs
        common = reduce(torch.promote_types, dtypes)
        wide = [row.to(common) for row in rows]
        if all(old.is_floating_point() or new.to(old.dtype).equal(old) for old, new in zip(rows, wide, strict=True)):
            return wide
    raise SchemaError(
        f"the rows of field {name!r} are {' and '.join(sorted(map(str, dtypes)))}, and a cast would change a value: "
        "put them in one dtype, or get them separately"
    )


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
