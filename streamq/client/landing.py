"""Lands a plan: in a slot, in private memory, or nowhere, as views."""

from __future__ import annotations

from array import array
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from streamq import protocol as p
from streamq.client.buffers import Slot
from streamq.client.columns import Opened, Tensors, Values, literal, read_columns
from streamq.client.link import Hold
from streamq.client.pool import Pool
from streamq.client.ragged import Ragged
from streamq.errors import CapacityError, SchemaError
from streamq.paths.driver import Copy, Route, Source, Target
from streamq.paths.router import Choice, Router
from streamq.sizes import format_size, round_up
from streamq.units.format import ALIGN, UnitView
from streamq.units.values import ValueCodec

_CPU = torch.device("cpu")
_VIEWS = (Choice("view", "copy=False", 0),)

TensorAt = Callable[[int, int, torch.dtype], torch.Tensor]


def _tensor_in(memory: memoryview, at: int, nbytes: int, dtype: torch.dtype) -> torch.Tensor:
    """The tensor refers to `memory` itself, and has a storage of its own, so it pickles without its neighbours."""
    if not nbytes:
        return torch.empty(0, dtype=dtype, device=_CPU)
    return torch.frombuffer(memory, dtype=dtype, count=nbytes // dtype.itemsize, offset=at)


class Contents:
    """A landed batch. Its columns become Python objects when they are first asked for."""

    def __init__(
        self,
        plan: p.Plan,
        columns: dict[str, Values | Tensors],
        codec: ValueCodec,
        tensor_at: TensorAt | None,
        paths: tuple[Choice, ...],
    ) -> None:
        self.plan = plan
        self.columns = columns
        self.paths = paths
        self._codec = codec
        self._tensor_at = tensor_at  # None where the spans are used in place

    def build(self, name: str) -> torch.Tensor | Ragged | list[Any]:
        column = self.columns[name]
        if isinstance(column, Values):
            try:
                return self._codec.decode_rows(column.cells, len(self.plan.keys))
            except SchemaError as error:
                raise SchemaError(f"cannot read field {name!r}: {error}") from None
        if self._tensor_at is None:
            return self._build_views(column)
        values = self._tensor_at(column.at, column.nbytes, column.dtype)
        if column.bounds is None:
            return values
        offsets = self._tensor_at(column.offsets_at, 8 * len(column.bounds), torch.int64)
        return Ragged([values], offsets, column.bounds, column.shapes)

    def _build_views(self, column: Tensors) -> torch.Tensor | Ragged:
        segments = [_tensor_in(source.memory, at, nbytes, column.dtype) for source, at, nbytes in column.spans]
        segments = segments or [torch.empty(0, dtype=column.dtype, device=_CPU)]
        if column.bounds is None:
            return torch.cat(segments) if len(segments) > 1 or column.shapes else segments[0]
        offsets = torch.frombuffer(array("q", column.bounds), dtype=torch.int64)
        return Ragged(segments, offsets, column.bounds, column.shapes)


def _arrange(columns: dict[str, Values | Tensors]) -> tuple[list[Copy], int]:
    """Give each tensor column its place: all the values, each aligned, and then all the offsets."""
    copies: list[Copy] = []
    offsets, end = array("q"), 0
    tensors = [column for column in columns.values() if isinstance(column, Tensors)]
    for column in tensors:
        column.at = end = round_up(end, ALIGN)
        for source, offset, nbytes in column.spans:
            copies.append((source, offset, end, nbytes))
            end += nbytes
    start = round_up(end, ALIGN)
    for column in tensors:
        if column.bounds is not None:
            column.offsets_at = start + 8 * len(offsets)
            offsets.extend(column.bounds)
    if offsets:
        source, _, nbytes = literal(offsets.tobytes())
        copies.append((source, 0, start, nbytes))
        end = start + nbytes
    return copies, end


class Reader:
    """What a client's gets and consumers share. Any thread may use it."""

    def __init__(self, router: Router, codec: ValueCodec) -> None:
        self.router = router
        self.codec = codec
        self.pool = Pool()

    def land(self, hold: Hold, plan: p.Plan, spilled: dict[int, memoryview], slot: Slot | None, copy: bool) -> Contents:
        """`hold` pins the plan's units, and ends when they are no longer needed."""
        if not copy:
            return self._view(hold, plan, spilled)
        try:
            columns = read_columns(plan, _open(plan, hold.link.arena.writable, spilled))
            copies, nbytes = _arrange(columns)
            tensor_at: TensorAt
            if slot is None:
                target = Target(_CPU, self.pool.take(nbytes))
                tensor_at = partial(_tensor_in, target.memory)
            elif nbytes <= slot.nbytes:
                target, tensor_at = slot.target, slot.tensor
            else:
                raise CapacityError(
                    f"a batch of {len(plan.keys)} samples needs {nbytes} bytes ({format_size(nbytes)}), but its slot "
                    f"has {slot.nbytes}: register larger buffers, or ask for fewer samples",
                    plan.keys,
                )
            paths = (self.router.move(Route("dram", target.device, nbytes), copies, target),) if copies else ()
        finally:
            hold.end()
        for column in columns.values():
            if isinstance(column, Tensors):
                column.spans.clear()
        return Contents(plan, columns, self.codec, tensor_at, paths)

    def _view(self, hold: Hold, plan: p.Plan, spilled: dict[int, memoryview]) -> Contents:
        units = _open(plan, hold.link.arena.protected, spilled)
        for _, source in units:
            hold.until_collected(source.memory)
        return Contents(plan, read_columns(plan, units), self.codec, None, _VIEWS)


def _open(plan: p.Plan, arena: memoryview, spilled: dict[int, memoryview]) -> list[Opened]:
    memories = [
        arena[unit.offset : unit.offset + unit.nbytes] if isinstance(unit, p.InArena) else spilled[index]
        for index, unit in enumerate(plan.units)
    ]
    return [(UnitView(memory), Source("dram", memory)) for memory in memories]
