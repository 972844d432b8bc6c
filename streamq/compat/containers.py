"""Makes and opens jagged tensors and `NonTensorStack`s, which cost more than the data in them takes to move.

The public constructors take about 250 µs for a jagged tensor and up to 30 µs for each value of a stack. So these use
the libraries' internals, and the tests compare them with the public ways.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict
from tensordict.utils import LinkedList
from torch.nested._internal.nested_tensor import NestedTensor

from streamq.inner.columns import CollectorPaused

# The attributes of a real stack, of its item and of the item's empty TensorDict, from which `stack` fills in others.
_STACK = vars(NonTensorStack(NonTensorData(data=None, batch_size=[])))
_ITEM = vars(_STACK["tensordicts"][0])
_EMPTY = vars(_ITEM["_tensordict"])
_DEFERRED_ROWS_MIN = 128
_SHALLOW = frozenset({"__class__", "_batch_size", "batch_size", "shape", "tolist"})


def jagged(values: torch.Tensor, offsets: torch.Tensor, lengths: Sequence[int], dim: int) -> torch.Tensor:
    """Rows that are ragged in their dimension `dim`. It knows its longest row, which is what it pads to."""
    nested = NestedTensor(values, offsets, _ragged_idx=dim + 1)  # giving the constructor the cache takes longer
    nested._metadata_cache = {"min_seqlen": torch.empty(min(lengths), 0), "max_seqlen": torch.empty(max(lengths), 0)}
    return nested


def rows_of(nested: torch.Tensor) -> list[torch.Tensor]:
    if isinstance(nested, NestedTensor) and nested._lengths is None:
        values, offsets, dim = nested._values.detach(), nested._offsets.tolist(), nested._ragged_idx - 1
        if offsets[0] == 0 and offsets[-1] == values.shape[dim]:
            return list(values.split_with_sizes(list(map(int.__sub__, offsets[1:], offsets)), dim))
    return list(nested.detach().unbind())


def stack(values: Sequence[Any]) -> NonTensorStack:
    state = {**_STACK, "_values": values, "_batch_size": torch.Size([len(values)])}
    del state["tensordicts"]
    object.__setattr__(made := object.__new__(_Deferred), "__dict__", state)
    return made if len(values) >= _DEFERRED_ROWS_MIN else _completed(made)


class _Deferred(NonTensorStack):
    """A stack that has bare `_values` and no items yet. Any use but `tolist` and its size makes it a real one.

    An item is six objects, and most columns of a large get are never looked at, or only listed.
    """

    lazy_stack = NonTensorStack.lazy_stack  # tensordict calls it on a stack's type

    def __new__(cls, *items: Any, **options: Any) -> Any:
        return NonTensorStack(*items, **options)

    def __getattribute__(self, name: str) -> Any:
        return object.__getattribute__(self, name) if name in _SHALLOW else getattr(_completed(self), name)

    def tolist(self, **options: Any) -> Any:
        values = _state(self).get("_values")
        if values is None or options.get("convert_tensors"):
            return _completed(self).tolist(**options)
        return LinkedList(values, td=self) if options.get("as_linked_list") else list(values)


def _state(stack: Any) -> dict[str, Any]:
    state: dict[str, Any] = object.__getattribute__(stack, "__dict__")
    return state


def _completed(deferred: Any) -> NonTensorStack:
    """Of threads that do this at once, the first to finish supplies the items."""
    items, payload, new, assign = [], _ITEM["_non_tensordict"], object.__new__, object.__setattr__
    with CollectorPaused():
        for value in _state(deferred).get("_values", ()):
            assign(empty := new(TensorDict), "__dict__", {**_EMPTY, "_tensordict": {}})
            state = {**_ITEM, "_tensordict": empty, "_non_tensordict": {**payload, "data": value}}
            assign(item := new(NonTensorData), "__dict__", state)
            items.append(item)
    _state(deferred).setdefault("tensordicts", items)
    _state(deferred).pop("_values", None)
    assign(deferred, "__class__", NonTensorStack)
    return cast(NonTensorStack, deferred)


def values_of(column: NonTensorStack) -> Any:
    if len(column.batch_size) == 1 and type(column) is not _Deferred:
        return [vars(item)["_non_tensordict"]["data"] for item in column.tensordicts]
    return column.tolist()


def tensordict(columns: dict[str, Any], rows: int) -> TensorDict:
    """The columns are known to have that many rows."""
    return TensorDict._new_unsafe(columns, batch_size=torch.Size([rows]))
