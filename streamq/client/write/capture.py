"""What must be noted about a put's values in the caller's own thread, at the moment of the call."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from streamq.devices import Event, open_device
from streamq.errors import CapacityError, SchemaError
from streamq.paths import d2h
from streamq.sizes import format_size
from streamq.units.copying import OneThread
from streamq.units.leaves import NARROWING_MAX, Leaf
from streamq.units.values import PLAIN, ValueCodec, check_dense, tensor_bytes


class Captured(dict[str, Any]):
    """Fields or columns, with an event behind the work that makes their device tensors."""

    fences: dict[torch.device, Event]
    nbytes = 0


def capture(
    fields: Mapping[str, Any],
    codec: ValueCodec,
    *,
    columns: bool = False,
    snapshot: int | None = None,
    pack: bool = True,
) -> Captured:
    """Containers are encoded now: they may hold tensors. Unless they `pack`, those on cards are copied to the host.

    With a `snapshot`, which is the engine's memory, the caller may change the values at once.
    """
    captured, cards, leaves = Captured(), list[torch.device](), list[Leaf]()
    copied_from = set[torch.device]()

    def copy_of(value: Any) -> Any:
        captured.nbytes += value.nbytes
        if snapshot is not None and captured.nbytes > NARROWING_MAX * snapshot:
            raise too_large("the put", captured.nbytes, snapshot)
        if not isinstance(value, torch.Tensor):
            return value.copy()
        check_dense(value)
        return (value.detach() if value.requires_grad else value).clone() if value.is_cpu else d2h.clone(value)

    def keep(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            if not value.is_cpu and not value.is_meta:
                cards.append(value.device)
            return value if snapshot is None else copy_of(value)
        if type(value) not in PLAIN:
            value = codec.split(value)
            captured.nbytes += len(value.data)
            leaves.extend(value.leaves)
        elif type(value) in (str, bytes):
            captured.nbytes += len(value)
        return value

    with OneThread():
        for name, value in fields.items():
            try:
                captured[name] = list(map(keep, value)) if columns and type(value) is list else keep(value)
            except SchemaError as error:
                raise SchemaError(f"cannot put field {name!r}: {error}") from None
        for leaf in leaves:
            if leaf.card is not None and pack and not cards:
                cards.append(leaf.card)
            if leaf.card is not None and not (pack and leaf.card == cards[0]):  # a unit is packed on one card
                open_device(leaf.card).check_format(leaf.source)
                copied_from.add(leaf.card)
                leaf.source, leaf.card = tensor_bytes(leaf.source).cpu(), None
            elif snapshot is not None:
                leaf.source = copy_of(leaf.source)
    for card in copied_from:
        d2h.confirm(card)
    captured.fences = {card: open_device(card).record() for card in set(cards)}
    return captured


def too_large(what: str, nbytes: int, budget_bytes: int) -> CapacityError:
    return CapacityError(
        f"{what} takes {format_size(nbytes)}, more than the engine's memory={format_size(budget_bytes)}: split it, "
        "or raise that"
    )
