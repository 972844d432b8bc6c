"""Batches."""

from __future__ import annotations

import asyncio
import logging
from concurrent.futures import Future
from functools import cached_property
from numbers import Integral
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

import numpy as np
import torch
from typing_extensions import Self

from streamq.client.batch import frames, show
from streamq.client.batch.contents import Contents
from streamq.client.batch.dense import Packed, Padded
from streamq.client.batch.gather import Gathered, values_of
from streamq.client.batch.ragged import Ragged, SharedRagged
from streamq.client.batch.resolve import Values
from streamq.client.batch.splits import Ranges
from streamq.errors import LeaseExpired, SampleNotFound, SchemaError, UsageError, name_some
from streamq.paths.router import Choice
from streamq.protocol.messages import chunks_in

if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping

    from tensordict import TensorDict

_log = logging.getLogger(__name__)


class Lease(Protocol):
    """What a batch needs of the lease that a consumer has on it."""

    slot: Any
    stage: Any  # "held" until it is settled
    seen: bool
    declined: bool

    def settle(self, outcome: Literal["ack", "retry"]) -> Future[Any]: ...

    def reject(self, keys: list[str]) -> Future[Any]: ...

    def mark_used(self, used: bool) -> None: ...


class Chunk(NamedTuple):
    """A part of a value, along its first dimension, and the policy version that wrote it."""

    offset: int
    length: int
    version: int | None


class Shared(NamedTuple):
    """Row `i` of the column is `values[rows[i]]`."""

    values: Any
    rows: list[int]


class BatchBase:
    """What the asynchronous and the blocking batch have in common."""

    def __init__(self, contents: Contents | Gathered, lease: Lease | None = None, keep_alive: object = None) -> None:
        self.step: int | None = contents.plan.step
        self.fields: list[str] = list(contents.columns)
        self.paths: tuple[Choice, ...] = contents.paths
        self._contents = contents
        self._lease = lease
        self._keep_alive = keep_alive
        self._built: dict[str, Any] = {}

    @cached_property
    def keys(self) -> list[str]:
        self._look()
        return self._contents.plan.keys

    @cached_property
    def versions(self) -> list[int | None]:
        self._look()
        return self._contents.plan.versions

    @cached_property
    def tags(self) -> list[dict[str, Any]]:
        self._look()
        return [tags or {} for tags in self._contents.plan.tags]

    @cached_property
    def groups(self) -> dict[Any, list[int]]:
        """The rows of each group, by the value of their `group_by` tag. A list in that tag becomes a tuple."""
        if (tag := self._contents.plan.group_by) is None:
            raise UsageError("this batch has no groups: consume with group_by=")
        groups: dict[Any, list[int]] = {}
        for row, tags in enumerate(self.tags):
            groups.setdefault(_hashable(tags.get(tag)), []).append(row)
        return groups

    def __len__(self) -> int:
        if not (count := len(self._contents.plan.keys)):
            self._look()  # there is no more to see in a rank's empty share
        return count

    def __contains__(self, name: object) -> bool:
        return name in self._contents.columns

    def __repr__(self) -> str:
        return f"Batch({len(self)} samples, fields={self.fields})"

    def __str__(self) -> str:
        return show.as_text(*self._preview())

    def _repr_pretty_(self, printer: Any, _: bool) -> None:
        printer.text(str(self))

    def _repr_html_(self) -> str:
        return show.as_html(*self._preview())

    def __getitem__(self, name: Any) -> Any:
        """A tensor of shape `(B,)` for 0-d tensors, a `Ragged` for other tensors, and a list for anything else.

        A `Padded` or a `Packed` takes the place of the `Ragged` where `consume` was given that `layout`.
        A slice, indexes or a mask, in place of a field's name, gives those rows as a batch.
        """
        if not (isinstance(name, str) or (isinstance(name, tuple) and name and isinstance(name[0], str))):
            return self._part(_rows_named(name, len(self)))
        self._check(name)
        return self._column(name)

    def split(self, size: int) -> list[Self]:
        """Mini-batches of `size` rows, the last maybe shorter, whose tensors are views of this batch's."""
        if not (isinstance(size, Integral) and size > 0):
            raise UsageError(f"split() takes a number of rows above 0, not {size!r:.80}")
        return [self._part(range(len(self))[first : first + size]) for first in range(0, len(self), size)]

    def valid(self, name: Any) -> torch.Tensor:
        """A bool tensor, on the CPU, that marks the rows whose value is not None."""
        self._check(name)
        return torch.tensor(self._valid(name), dtype=torch.bool, device="cpu")

    def chunks(self, name: Any) -> list[list[Chunk]]:
        """Each row's chunks, in order. A value that was put whole is one chunk, with the sample's version."""
        self._check(name)
        chunked = {
            entry.at: list(map(Chunk._make, chunks_in(entry.runs, entry.versions)))
            for entry in self._contents.plan.chunks
            if entry.column == name
        }
        ranges = self._ranges(name)
        return [
            chunked[row]
            if row in chunked
            else [Chunk(0, ranges[row].length if ranges else _length(self[name][row]) if valid else 0, version)]
            for row, (valid, version) in enumerate(zip(self.valid(name).tolist(), self.versions, strict=True))
        ]

    def ranges(self, name: Any) -> list[Ranges]:
        """For a field that was read by `ranges=` or `cp_fields=`: each row's whole length, and the positions it has."""
        self._check(name)
        if (ranges := self._ranges(name)) is None:
            raise UsageError(f"field {name!r} was read whole: it is in neither ranges= nor cp_fields=")
        return ranges

    def sealed(self, name: Any) -> list[bool]:
        """Whether each row's value is complete. One that was put whole is."""
        self._check(name)
        growing = {entry.at for entry in self._contents.plan.chunks if entry.column == name and not entry.sealed}
        return [row not in growing for row in range(len(self))]

    def shared(self, name: Any) -> Shared:
        """The column with each shared value once, in the order of first use, and each row's index into that."""
        column, index = self[name], list(self._contents.indexes.get(name, range(len(self))))
        if isinstance(column, SharedRagged):
            return Shared(column._distinct, index)
        rows = list({value: row for row, value in enumerate(index)}.values())
        if isinstance(column, Ragged):
            return Shared(column, index)
        if isinstance(column, Padded | Packed):
            return Shared(Ragged._of([column[row] for row in rows], column.values), index)
        return Shared([column[row] for row in rows] if isinstance(column, list) else column[rows], index)

    def to_tensordict(self, ragged_dims: Mapping[str, int] | None = None) -> TensorDict:
        """Ragged columns become jagged tensors, ragged in the rows' first dimension unless `ragged_dims` says.

        Lists become `NonTensorStack`s, and so do tensor rows that are None or do not fit one jagged tensor.
        A padded column becomes its dense `values`, and a packed one is treated as ragged.
        """
        try:
            from tensordict import NonTensorData, NonTensorStack, TensorDict
        except ImportError as error:
            raise UsageError("to_tensordict() needs the tensordict package: pip install tensordict") from error
        columns = {name: self[name] for name in self.fields}
        for name, column in columns.items():
            if isinstance(column, Padded):
                columns[name] = column.values
            if isinstance(column, Packed):
                column = Ragged._of(list(column), column.values)
            if isinstance(column, Ragged):
                columns[name] = column = _jagged_or_rows(column, (ragged_dims or {}).get(name, 0))
            if isinstance(column, list):
                rows = [NonTensorData(data=row, batch_size=[]) for row in column]
                columns[name] = NonTensorStack(*rows) if rows else NonTensorData(data=None, batch_size=[0])
        return TensorDict(columns, batch_size=[len(self)])

    def to_arrow(self) -> Any:
        """A `pyarrow.Table` with key, version, tags and each field, as `export` writes them."""
        return frames.to_arrow(*self._by_row())

    def to_pandas(self) -> Any:
        """A `DataFrame` with key, version, tags and each field. Tensors become NumPy arrays."""
        return frames.to_pandas(*self._by_row())

    def _by_row(self) -> tuple[dict[str, list[Any]], dict[str, list[Any]]]:
        rows, fields = [(self, row) for row in range(len(self))], {}
        for name in self.fields:
            self._check(name)
            fields[_label(name)] = values_of(rows, name)
        return {"key": self.keys, "version": self.versions, "tags": self.tags}, fields

    def _preview(self) -> tuple[list[tuple[str, list[Any]]], str]:
        """Its first rows, by column, and a caption. It does not count as looking, and never raises for a field."""
        plan, count = self._contents.plan, len(self._contents.plan.keys)
        rows = [(self, row) for row in range(min(count, show.ROWS_SHOWN))]
        tags = [tags or {} for tags in plan.tags[: len(rows)]]
        own: dict[str, list[Any]] = {"key": plan.keys, "version": plan.versions, "tags": tags}
        columns: list[tuple[str, list[Any]]] = [(name, list(values[: len(rows)])) for name, values in own.items()]
        for name in self.fields:
            try:
                columns.append((_label(name), ["<released>"] * len(rows) if self._expired else values_of(rows, name)))
            except SchemaError as error:
                columns.append((_label(name), [f"<{error}>"] * len(rows)))
        return columns, f"{count:,} samples" + f", of which the first {len(rows)} are shown" * (count > len(rows))

    @property
    def _expired(self) -> bool:
        return self._lease is not None and self._lease.slot is not None and self._lease.stage != "held"

    def _column(self, name: Any) -> Any:
        if name not in self._built:
            self._built[name] = self._contents.build(name)
        return self._built[name]

    def _valid(self, name: Any) -> list[bool]:
        if isinstance(self._contents, Gathered):
            return self._contents.valid(name)
        if isinstance(column := self._contents.columns[name], Values):
            return [value is not None for value in self._column(name)]
        return [column.shapes.get(row, ()) is not None for row in range(len(self._contents.plan.keys))]

    def _ranges(self, name: Any) -> list[Ranges] | None:
        if not isinstance(self._contents, Gathered):
            self._column(name)
            return getattr(self._contents.columns[name], "ranges", None)
        parts = {part: part._ranges(name) for part in dict(self._contents.rows) if name in part}
        rows = [some[row] for part, row in self._contents.rows if (some := parts.get(part))]
        return rows if len(rows) == len(self._contents.rows) else None

    def _part(self, rows: Iterable[int]) -> Self:
        return type(self)(Gathered([(self, row) for row in rows], self.fields, {}, self), self._lease)

    def _look(self) -> None:
        """Leaving the loop acknowledges only a batch whose samples were looked at."""
        if (lease := self._lease) is not None and not lease.seen:
            lease.seen = True
            if lease.declined:
                _log.warning(
                    "this batch will be delivered again, since its loop was left before it was looked at: "
                    "to use a batch after the loop, call ack() in it"
                )

    def _check(self, name: Any) -> None:
        self._look()
        if name not in self._contents.columns:
            raise _NoSuchField(f"this batch has the fields {self.fields}, not {name!r}")
        if self._expired:
            raise LeaseExpired(
                "this batch was acknowledged or given back, and its slot may hold another: clone what you need first"
            )

    def _reject(self, groups: tuple[Any, ...]) -> Future[Any] | None:
        if self._lease is None:
            raise UsageError("a batch from get() belongs to no task, so it has no groups to reject")
        known, names = self.groups, dict.fromkeys(map(_hashable, groups))
        if unknown := [str(name) for name in names if name not in known]:
            raise UsageError(f"this batch has no group {name_some(unknown)}: it has {name_some(list(map(str, known)))}")
        keys = [self.keys[row] for name in names for row in known[name]]
        return self._lease.reject(keys) if keys else None

    def _settle(self, outcome: Literal["ack", "retry"]) -> Future[Any] | None:
        if self._lease is not None and isinstance(self._contents, Gathered):
            raise UsageError(f"these are some rows of a batch: call {outcome}() on the whole of it")
        if self._lease is None and outcome == "retry":
            raise UsageError("a batch from get() belongs to no task, so it cannot be retried")
        try:
            return None if self._lease is None else self._lease.settle(outcome)
        finally:
            self._keep_alive = None


class _NoSuchField(SampleNotFound, KeyError):
    __str__ = SampleNotFound.__str__


def _label(name: str | tuple[str, ...]) -> str:
    return name if isinstance(name, str) else ".".join(name)


def _rows_named(index: Any, count: int) -> Iterable[int]:
    if isinstance(index, slice):
        return range(count)[index]
    if isinstance(index, Integral):
        raise UsageError(f"give rows as a list: batch[[{index}]] is a batch of one, and batch[name][{index}] a value")
    rows = np.asarray(index.cpu() if isinstance(index, torch.Tensor) else index)
    if rows.ndim != 1 or (rows.size and rows.dtype.kind not in "biu"):
        raise UsageError(f"a batch takes a field's name, a slice, indexes or a mask, not {index!r:.80}")
    picked: list[int] = np.arange(count)[rows].tolist() if rows.size else []
    return picked


def _hashable(tag: Any) -> Any:
    if isinstance(tag, dict):
        return tuple(sorted((name, _hashable(item)) for name, item in tag.items()))
    return tuple(map(_hashable, tag)) if isinstance(tag, list | tuple) else tag


def _length(value: Any) -> int:
    """Along the first dimension. A value that has none counts as 1."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return len(value) if value.ndim else 1
    return len(value) if isinstance(value, list | tuple | str | bytes | bytearray) else 1


def _jagged_or_rows(column: Ragged, dim: int) -> torch.Tensor | list[torch.Tensor | None]:
    try:
        return list(column) if None in column.shapes else column.nested(dim)
    except UsageError:
        return list(column)


class Batch(BatchBase):
    """Some samples, by column. `paths` says which drivers moved it, and why those."""

    async def ack(self) -> None:
        """The task is done with these samples. Raises `LeaseExpired` if they were taken back first."""
        await _confirmed(self._settle("ack"))

    async def retry(self) -> None:
        """Give the samples back, to be delivered again. It costs each an attempt."""
        await _confirmed(self._settle("retry"))

    async def reject(self, *groups: Any) -> None:
        """Have these `groups` counted as dropped, not as trained on. The batch's columns stay as they are."""
        await _confirmed(self._reject(groups))


async def _confirmed(future: Future[Any] | None) -> None:
    if future is not None:
        await asyncio.wrap_future(future)
