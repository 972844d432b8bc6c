"""Reads that belong to no task: ask for a plan, and land it."""

from __future__ import annotations

from concurrent.futures import CancelledError, Future
from functools import partial
from typing import Any

import torch

from streamq.client.batch.contents import Contents
from streamq.client.connection.link import Hold
from streamq.client.connection.stream_channel import StreamChannel
from streamq.client.connection.waiting import in_thread
from streamq.client.read.from_disk import Unreadable
from streamq.client.read.from_nodes import Grants, open_ahead
from streamq.client.read.land import Reader
from streamq.client.read.recovery import Recovery
from streamq.client.read.slots import Slot, UserSlot
from streamq.errors import EngineUnavailable, Replan, StreamqError, UsageError
from streamq.net.bulk import OpenGrant
from streamq.net.frames import Delivery
from streamq.paths.steps import Steps, finish
from streamq.protocol import messages as p
from streamq.units.copying import ON_LOOP_BYTES_MAX


def check_destination(into: object, copy: bool) -> None:
    if into is not None and not copy:
        raise UsageError("into= and device= copy a batch, and copy=False does not: give one of them")


def slot_for(into: torch.Tensor | None, copy: bool) -> UserSlot | None:
    check_destination(into, copy)
    return None if into is None else UserSlot(into)


def _is_heavy(plan: p.Plan, grants: Grants) -> bool:
    """Whether landing it on the event loop could hold that up. Many rows may share one blob."""
    sizes = []
    for unit in plan.units:
        if type(unit) is p.InArena:
            sizes.append(unit.nbytes)
        elif type(unit) is p.AtNode and unit.holder in grants and (opened := grants[unit.holder].opened).inline:
            sizes.append(sum([head.end - head.start for head in opened.heads[unit.excerpt : unit.excerpt + 1]]))
        else:
            return True
    return sum(sizes) + sum(sizes[index] for index in plan.shared) * len(plan.keys) > ON_LOOP_BYTES_MAX


async def _landed(reader: Reader, steps: Steps[Contents], blocks: bool) -> Contents:
    """Light work is done on the event loop, unless it comes to wait, as for an async driver."""
    if not blocks:
        try:
            next(steps)
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]
    stop: Future[None] = Future()
    landing = partial(finish, steps, stop, reader.closing)
    try:
        return await in_thread(reader.threads, landing, partial(stop.set_result, None))
    except CancelledError:  # not asyncio's
        raise EngineUnavailable("this client was closed while the batch was landing") from None


async def _land_delivery(
    channel: StreamChannel, reader: Reader, delivery: Delivery, slot: Slot | None, copy: bool, options: dict[str, Any]
) -> Contents:
    if not channel.connected:  # it came by another socket, so the link may have closed in the same turn
        raise Replan("the connection to the engine has ended")
    plan, network = delivery.plan, channel.link.welcome.network
    assert network is not None and delivery.opened is not None
    grants = {0: OpenGrant.delivered(reader.bulk, network, plan.holders[0], delivery.opened)}
    steps = reader.land(Hold(channel.link, None), plan, slot, copy, grants=grants, **options)
    contents = await _landed(reader, steps, _is_heavy(plan, grants))
    channel.inbox.count([(choice.path, choice.nbytes) for choice in contents.paths])
    return contents


async def read(
    channel: StreamChannel, reader: Reader, request: p.Call, slot: Slot | None, copy: bool, **options: Any
) -> Contents | None:
    """None if the engine answers with no plan."""
    card, recovery = slot and slot.card, Recovery()
    short_cut = type(request) is p.Get and not (card or reader.router.fabric)
    while True:
        if isinstance(request, p.Get):
            request.vendor, request.inbox = card.vendor.kind if card and not recovery.detour else None, None
            if short_cut:
                channel.inbox.offer(request)
        try:
            if type(plan := await channel.call(request)) is Delivery:
                return await _land_delivery(channel, reader, plan, slot, copy, options)
            if not isinstance(plan, p.Plan):
                return None
            hold = Hold(channel.link, p.Release(plan.id))
            grants: Grants = {}
            land = partial(reader.land, hold, plan, slot, copy, grants=grants, **options)
            try:
                if plan.holders and not (card or reader.router.fabric) and (network := hold.link.welcome.network):
                    await open_ahead(reader.bulk, network, plan, grants)
                contents = await _landed(reader, land(), card is not None or _is_heavy(plan, grants))
                if (
                    short_cut
                    and len(grants) == len(plan.holders) == 1
                    and grants[0].opened.inline
                    and channel.connected
                ):
                    channel.inbox.open(reader.bulk, grants[0].network, plan.holders[0])
                return recovery.landed(contents)
            except BaseException:
                for grant in grants.values():
                    grant.close()
                hold.end()
                raise
        except StreamqError as error:
            short_cut = False
            if isinstance(error, Unreadable) and isinstance(request, p.Get) and request.ranged:
                request.ranged = False  # the engine loads the units, and so finds out if they are damaged
                continue
            question = recovery.question(error)
            if not recovery.should_retry(error, question and await channel.call(question)):
                raise
