"""Reads that belong to no task: ask for a plan, and land it."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from streamq.client.batch.contents import Contents
from streamq.client.connection.link import Hold
from streamq.client.connection.stream_channel import StreamChannel
from streamq.client.connection.waiting import in_thread
from streamq.client.read.land import Reader
from streamq.client.read.recovery import Recovery
from streamq.client.read.slots import Slot, UserSlot
from streamq.errors import StreamqError, UsageError
from streamq.protocol import messages as p
from streamq.units.copying import ON_LOOP_BYTES_MAX


def check_destination(into: object, copy: bool) -> None:
    if into is not None and not copy:
        raise UsageError("into= and device= copy a batch, and copy=False does not: give one of them")


def slot_for(into: torch.Tensor | None, copy: bool) -> UserSlot | None:
    check_destination(into, copy)
    return None if into is None else UserSlot(into)


def _is_heavy(plan: p.Plan) -> bool:
    """Whether landing it on the event loop could hold that up. Many rows may share one blob."""
    if not all(type(unit) is p.InArena for unit in plan.units):
        return True
    sizes = [unit.nbytes for unit in plan.units]  # type: ignore[union-attr]
    return sum(sizes) + sum(sizes[index] for index in plan.shared) * len(plan.keys) > ON_LOOP_BYTES_MAX


async def read(
    channel: StreamChannel, reader: Reader, request: p.Call, slot: Slot | None, copy: bool, **options: Any
) -> Contents | None:
    """None if the engine answers with no plan."""
    card, recovery = slot and slot.card, Recovery()
    while True:
        if isinstance(request, p.Get):
            request.vendor = card.vendor.kind if card and not recovery.detour else None
        try:
            if not isinstance(plan := await channel.call(request), p.Plan):
                return None
            hold = Hold(channel.link, p.Release(plan.id))
            land = partial(reader.land, hold, plan, slot, copy, **options)
            blocks = card is not None or plan.holders or _is_heavy(plan)
            try:
                return recovery.landed(await in_thread(reader.threads, land) if blocks else land())
            except BaseException:
                hold.end()
                raise
        except StreamqError as error:
            question = recovery.question(error)
            if not recovery.should_retry(error, question and await channel.call(question)):
                raise
