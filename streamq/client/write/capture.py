"""What must be noted about a put's values in the caller's own thread, at the moment of the call."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from streamq.devices import Event, open_device
from streamq.errors import SchemaError
from streamq.paths import d2h
from streamq.units.copying import OneThread
from streamq.units.values import PLAIN, Encoded, ValueCodec, check_dense


class Captured(dict[str, Any]):
    """Fields or columns, with an event behind the work that makes their device tensors."""

    fences: dict[torch.device, Event]
    nbytes = 0


def capture(fields: Mapping[str, Any], codec: ValueCodec, *, columns: bool = False, snapshot: bool = False) -> Captured:
    """With `snapshot`, the caller may change the values at once. Containers are encoded now: they may hold tensors."""
    captured, cards = Captured(), set[torch.device]()

    def keep(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            if not value.is_cpu and not value.is_meta:
                cards.add(value.device)
            if snapshot:
                check_dense(value)
                value = (value.detach() if value.requires_grad else value).clone() if value.is_cpu else d2h.clone(value)
                captured.nbytes += value.nbytes
        elif type(value) not in PLAIN:
            value = Encoded(codec.encode(value))
            captured.nbytes += len(value.data)
        elif type(value) in (str, bytes):
            captured.nbytes += len(value)
        return value

    with OneThread():
        for name, value in fields.items():
            try:
                captured[name] = list(map(keep, value)) if columns and type(value) is list else keep(value)
            except SchemaError as error:
                raise SchemaError(f"cannot put field {name!r}: {error}") from None
    captured.fences = {card: open_device(card).record() for card in cards}
    return captured
