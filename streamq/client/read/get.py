"""Reads that belong to no task: ask for a plan, and land it."""

from __future__ import annotations

from functools import partial

import torch

from streamq.client.batch.contents import Contents
from streamq.client.connection.link import Hold
from streamq.client.connection.waiting import in_thread
from streamq.client.context import Context
from streamq.client.read.from_disk import Unreadable
from streamq.client.read.land import TRIES_PER_READ, HbmOutOfReach
from streamq.client.read.slots import Slot, UserSlot
from streamq.errors import Replan, UsageError
from streamq.net.bulk import Unreachable
from streamq.protocol import messages as p


def check_destination(into: object, copy: bool) -> None:
    if into is not None and not copy:
        raise UsageError("into= and device= copy a batch, and copy=False does not: give one of them")


def slot_for(into: torch.Tensor | None, copy: bool) -> UserSlot | None:
    check_destination(into, copy)
    return None if into is None else UserSlot(into)


async def read(context: Context, request: p.Call, slot: Slot | None, copy: bool) -> Contents | None:
    """None if the engine answers with no plan."""
    channel, reader = context.channel, context.reader
    card, detour, misses = slot and slot.card, None, 0

    while True:
        if isinstance(request, p.Get):
            request.vendor = card.vendor.kind if card and not detour else None
        try:
            if not isinstance(plan := await channel.call(request), p.Plan):
                return None
        except Replan:
            continue
        hold = Hold(channel.link, p.Release(plan.id))
        try:
            if card is None and not plan.holders and p.OnDisk not in map(type, plan.units):
                return reader.land(hold, plan, slot, copy)
            contents = await in_thread(context.threads, partial(reader.land, hold, plan, slot, copy))
        except HbmOutOfReach as error:
            detour = f"units in HBM are demoted first, as {error}"
        except Unreadable as error:
            hold.end()
            if await channel.call(p.Suspect(0, error.location)):
                raise
        except Unreachable as error:
            hold.end()
            misses += bool(await channel.call(p.Unreachable(0, error.node))) and error.counts
            if misses >= TRIES_PER_READ:
                raise
        except BaseException:
            hold.end()
            raise
        else:
            if detour:
                contents.note(detour)
            return contents
