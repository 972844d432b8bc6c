"""Makes and opens jagged tensors and `NonTensorStack`s, which cost more than the data in them takes to move.

The public constructors take about 250 µs for a jagged tensor and up to 30 µs for each value of a stack. The shortcuts
here use the libraries' internals, so each is tried once against the public way, which takes over if they disagree.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict

_CHANGED_INTERNALS = (AttributeError, ImportError, LookupError, RuntimeError, TypeError)


def jagged(values: torch.Tensor, offsets: torch.Tensor, lengths: Sequence[int], dim: int) -> torch.Tensor:
    """Rows that are ragged in their dimension `dim`. It knows its longest row, which is what it pads to."""
    return _jagged_maker()(values, offsets, min(lengths), max(lengths), dim)


def rows_of(nested: Any) -> list[torch.Tensor]:
    state = vars(nested)
    if {"_values", "_offsets", "_lengths", "_ragged_idx"} <= state.keys() and state["_lengths"] is None:
        values, offsets, dim = state["_values"].detach(), state["_offsets"].tolist(), state["_ragged_idx"] - 1
        if offsets[0] == 0 and offsets[-1] == values.shape[dim]:
            return list(values.split_with_sizes(list(map(int.__sub__, offsets[1:], offsets)), dim))
    return list(nested.detach().unbind())


def stack(values: Sequence[Any]) -> NonTensorStack:
    return _stack_maker()(values)


def values_of(column: NonTensorStack) -> list[Any]:
    try:
        if column.stack_dim == 0 and len(column.batch_size) == 1:
            return [vars(item)["_non_tensordict"]["data"] for item in column.tensordicts]
    except _CHANGED_INTERNALS:
        pass
    values: list[Any] = column.tolist()
    return values


def tensordict(columns: dict[str, Any], rows: int) -> TensorDict:
    """The columns are known to have that many rows."""
    make = getattr(TensorDict, "_new_unsafe", TensorDict)
    return make(columns, batch_size=torch.Size([rows]))


def _public_jagged(values: torch.Tensor, offsets: torch.Tensor, least: int, most: int, dim: int) -> torch.Tensor:
    return torch.nested.nested_tensor_from_jagged(
        values, offsets, jagged_dim=dim + 1, min_seqlen=least, max_seqlen=most
    )


@cache
def _jagged_maker() -> Callable[[torch.Tensor, torch.Tensor, int, int, int], torch.Tensor]:
    try:
        from torch.nested._internal.nested_tensor import NestedTensor

        def make(values: torch.Tensor, offsets: torch.Tensor, least: int, most: int, dim: int) -> torch.Tensor:
            nested = NestedTensor(values, offsets, _ragged_idx=dim + 1)
            nested._metadata_cache = {"min_seqlen": torch.empty(least, 0), "max_seqlen": torch.empty(most, 0)}
            return nested

        probe: Any = make(torch.zeros(4, 5, device="cpu"), torch.tensor([0, 2, 5], device="cpu"), 2, 3, 1)
        if (probe._maybe_min_seqlen, probe._maybe_max_seqlen, probe._ragged_idx) == (2, 3, 2):
            return make
    except _CHANGED_INTERNALS:
        pass
    return _public_jagged


def _public_stack(values: Sequence[Any]) -> NonTensorStack:
    return NonTensorStack(*[NonTensorData(data=value, batch_size=[]) for value in values])


@cache
def _stack_maker() -> Callable[[Sequence[Any]], NonTensorStack]:
    try:
        whole = vars(_public_stack([None]))
        item = vars(whole["tensordicts"][0])
        payload, inner, new, assign = item["_non_tensordict"], vars(item["_tensordict"]), object.__new__, _assign

        def make(values: Sequence[Any]) -> NonTensorStack:
            items = []
            for value in values:
                assign(empty := new(TensorDict), "__dict__", {**inner, "_tensordict": {}})
                state = {**item, "_tensordict": empty, "_non_tensordict": {**payload, "data": value}}
                assign(data := new(NonTensorData), "__dict__", state)
                items.append(data)
            state = {**whole, "tensordicts": items, "_batch_size": torch.Size([len(items)])}
            assign(made := new(NonTensorStack), "__dict__", state)
            return made

        # A container that this code does not know of would be shared by all the copies.
        mutable = [
            name for part in (whole, item, inner) for name, v in part.items() if isinstance(v, list | dict | set)
        ]
        probe = make([1, "b"])
        if mutable == ["tensordicts", "_non_tensordict", "_tensordict"] and (len(probe), probe[1].data) == (2, "b"):
            return make
    except _CHANGED_INTERNALS:
        pass
    return _public_stack


_assign = object.__setattr__
