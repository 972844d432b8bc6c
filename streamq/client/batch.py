"""Batches."""

from __future__ import annotations

import asyncio
from concurrent.futures import Future
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

import torch

from streamq.client.columns import Values
from streamq.client.dense import Packed, Padded
from streamq.client.landing import Contents
from streamq.client.ragged import Ragged
from streamq.errors import LeaseExpired, SampleNotFound, UsageError
from streamq.paths.router import Choice

if TYPE_CHECKING:
    from collections.abc import Mapping

    from tensordict import TensorDict

    from streamq.client.lander import Lease


class BatchBase:
    """What the asynchronous and the blocking batch have in common."""

    def __init__(self, contents: Contents, lease: Lease | None = None, keep_alive: object = None) -> None:
        self.keys: list[str] = contents.plan.keys
        self.versions: list[int | None] = contents.plan.versions
        self.fields: list[str] = list(contents.columns)
        self.paths: tuple[Choice, ...] = contents.paths
        self._contents = contents
        self._lease = lease
        self._keep_alive = keep_alive
        self._built: dict[str, Any] = {}

    @cached_property
    def tags(self) -> list[dict[str, Any]]:
        return [tags or {} for tags in self._contents.plan.tags]

    def __len__(self) -> int:
        return len(self.keys)

    def __contains__(self, name: object) -> bool:
        return name in self._contents.columns

    def __repr__(self) -> str:
        return f"Batch({len(self)} samples, fields={self.fields})"

    def __getitem__(self, name: str) -> Any:
        """A tensor of shape `(B,)` for 0-d tensors, a `Ragged` for other tensors, and a list for anything else.

        A `Padded` or a `Packed` takes the place of the `Ragged` where `consume` was given that `layout`.
        """
        self._check(name)
        if name not in self._built:
            self._built[name] = self._contents.build(name)
        return self._built[name]

    def valid(self, name: str) -> torch.Tensor:
        """A bool tensor, on the CPU, that marks the rows whose value is not None."""
        self._check(name)
        column = self._contents.columns[name]
        if isinstance(column, Values):
            marks = [value is not None for value in self[name]]
        else:
            marks = [column.shapes.get(row, ()) is not None for row in range(len(self))]
        return torch.tensor(marks, dtype=torch.bool, device="cpu")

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

    def _check(self, name: str) -> None:
        if name not in self._contents.columns:
            raise _NoSuchField(f"this batch has the fields {self.fields}, not {name!r}")
        if self._lease is not None and self._lease.slot is not None and self._lease.outcome is not None:
            raise LeaseExpired(
                "this batch was acknowledged or given back, and its slot may hold another: clone what you need first"
            )

    def _settle(self, outcome: Literal["ack", "retry"]) -> Future[Any] | None:
        if self._lease is None and outcome == "retry":
            raise UsageError("a batch from get() belongs to no task, so it cannot be retried")
        try:
            return None if self._lease is None else self._lease.settle(outcome)
        finally:
            self._keep_alive = None


class _NoSuchField(SampleNotFound, KeyError):
    __str__ = SampleNotFound.__str__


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


async def _confirmed(future: Future[Any] | None) -> None:
    if future is not None:
        await asyncio.wrap_future(future)
