"""The options of `consume`, and the cursor that they make."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Literal

import msgspec
import numpy as np
import torch

from streamq.client import arguments as check
from streamq.client.arguments import check_fields
from streamq.client.batch.inside import Field
from streamq.client.batch.padding_options import LayoutOptions, take_layouts
from streamq.client.batch.splits import split
from streamq.client.connection.stream_channel import StreamChannel
from streamq.client.consume.cursor import Cursor
from streamq.client.consume.prefetcher import Prefetcher
from streamq.client.consume.state import ConsumerState
from streamq.client.read.get import check_destination
from streamq.client.read.land import Reader
from streamq.client.read.slots import Buffers, Claim
from streamq.devices import Device, open_device
from streamq.errors import DeviceError, UsageError
from streamq.protocol import messages as p
from streamq.protocol.consume_options import checked


class ConsumeOptions(LayoutOptions, total=False):
    """The API page and the page on batches describe each, with its default."""

    task: str
    batch_size: int | None
    into: Buffers | None
    device: torch.device | str | None
    copy: bool
    ack: Literal["auto", "manual"]
    timeout: float | None
    prefetch: int
    lease_timeout: float | None
    max_attempts: int
    on_lost: Literal["raise", "skip"]
    on_incomplete: Literal["raise", "drop"]
    finish_grace: float
    drop_last: bool
    group_by: str | None
    group_size: int | None
    group_deadline: float | None
    group_policy: Literal["raise", "drop", "partial"]
    max_tokens: int | None
    length_field: str | None
    rank: int | None
    world_size: int | None
    replica_rank: int | None
    replica_size: int | None
    cp_rank: int | None
    cp_size: int | None
    cp_split: Literal["contiguous", "zigzag"] | None
    cp_fields: Sequence[Field] | None
    max_staleness: int | None
    on_stale: Literal["drop", "keep"]
    selector: str
    selector_options: Mapping[str, Any]
    seed: int | None
    max_uses: int
    capacity: int | None
    max_wait: float | None
    batches_per_version: int | None


def open_cursor(
    channel: StreamChannel,
    reader: Reader,
    stream: str,
    fields: Iterable[Field],
    *,
    into: Buffers | None = None,
    device: torch.device | str | None = None,
    copy: bool = True,
    ack: str = "auto",
    timeout: float | None = None,
    **options: Any,
) -> Cursor:
    if unknown := options.keys() - ConsumeOptions.__annotations__.keys():
        raise UsageError(f"consume() has no option {min(unknown)!r}: it has {list(ConsumeOptions.__annotations__)}")
    if ack not in ("auto", "manual"):
        raise UsageError(f"ack must be 'auto' or 'manual', not {ack!r}")
    if into is not None and not isinstance(into, Buffers):
        raise UsageError("into= takes what register_buffers() returns")
    card = _card_for(into, device)
    check_destination(into or card, copy)
    options = {name: value.item() if isinstance(value, np.generic) else value for name, value in options.items()}
    names, wanted = check_fields(fields, unique=True)
    options |= {"fields": names, "slots": into and len(into)}
    if (layouts := take_layouts(wanted or names, options)) and not copy:
        raise UsageError("a padded or packed layout is made by copying, and copy=False does not: give one of them")
    cp_fields = options.pop("cp_fields", None)
    try:
        options["selector_options"] = check.check_tags(options.get("selector_options")) or {}
        vendor = card.vendor.kind if card else None
        request = p.Consume(0, stream, checked(msgspec.convert(options, p.ConsumeOptions)), vendor)
        p.frame(request)
        split(layouts, cp_fields, wanted or names, request.options)
    except (msgspec.ValidationError, OverflowError, UnicodeError, UsageError) as error:
        raise UsageError(f"bad option for consume() on stream {stream!r}: {error}") from None

    def start(before: ConsumerState | None) -> ConsumerState:
        channel.check_open()
        request.stream_id = request.stream_id or channel.opened.id
        request.catalog = request.catalog or channel.link.welcome.catalog
        claim = into._claim() if into else Claim([], card) if card else None
        state = ConsumerState(claim, before)
        Prefetcher(state, partial(reader.land_beside_others, copy=copy, layouts=layouts, wanted=wanted)).start(
            channel.link, request, claim
        )
        return state

    return Cursor(request, start, ack == "manual", check.check_timeout(timeout))


def _card_for(into: Buffers | None, device: torch.device | str | None) -> Device | None:
    wanted = None if device is None or str(device).startswith("cpu") else open_device(device)
    actual = wanted if into is None else None if into.device.type == "cpu" else open_device(into.device)
    if device is not None and actual is not wanted:
        raise DeviceError(
            f"the slots are on {actual or 'the CPU'}, not on device={str(device)!r}: give one or the other"
        )
    return actual
