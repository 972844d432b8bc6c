"""Values on their way into a table, and the columns that come out of one."""

from __future__ import annotations

from operator import sub
from typing import Any

import torch

from streamq.client.arguments import as_columns, check_integer, check_names, check_tags
from streamq.client.batch.contents import Contents
from streamq.client.batch.ragged import Ragged
from streamq.client.batch.resolve import Tensors
from streamq.client.read.collector import CollectorPaused
from streamq.client.write.capture import capture
from streamq.devices import cards_in_use
from streamq.paths import d2h
from streamq.units.values import ValueCodec, check_dense

__all__ = [
    "CODEC", "CollectorPaused", "Contents", "as_columns", "captured", "cards_in_use", "check_integer", "check_names",
    "check_tags", "flat_lengths", "has_none", "host_copy", "rows_in",
]  # fmt: skip
CODEC = ValueCodec(allow_pickle=True)


def captured(values: dict[str, Any], *, columns: bool) -> dict[str, Any]:
    """Call it in the thread that made the values, so that device tensors are read after that thread's queued work."""
    return capture(values, CODEC, columns=columns) if cards_in_use() else values


def host_copy(value: Any) -> Any:
    """A copy with its tensors in host memory. Call it in the thread that made them."""
    if not isinstance(value, torch.Tensor):
        if cards_in_use():
            capture({"value": value}, CODEC, pack=False)  # for its checks
        return CODEC.decode(CODEC.encode(value))
    if type(value) is torch.Tensor and value.layout == torch.strided and not value.is_nested:
        check_dense(value)
    copy = value.detach().to("cpu", copy=True)
    if not value.is_cpu:
        d2h.confirm(value.device)
    return copy


def has_none(contents: Contents, name: str) -> bool:
    """Whether this is a column of tensors in which some row is None."""
    column = contents.columns[name]
    return isinstance(column, Tensors) and None in column.shapes.values()


def flat_lengths(column: Ragged) -> list[int] | None:
    """The rows' lengths, if all are known to be one-dimensional."""
    return None if column._shapes else list(map(sub, column._bounds[1:], column._bounds))


def rows_in(contents: Contents, name: str) -> list[Any]:
    column, built = contents.columns[name], contents.build(name)
    nones = column.shapes if isinstance(column, Tensors) and isinstance(built, torch.Tensor) else {}
    return [None if row in nones else value for row, value in enumerate(built)]
