"""Waiting on a stream for something other than a batch: tags, drops, chunks, or leave to produce."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from typing import Any, NamedTuple

import msgspec

from streamq.client.arguments import check_integer
from streamq.client.batch.contents import Contents
from streamq.client.connection.stream_channel import StreamChannel
from streamq.client.connection.waiting import COMPLAIN_AFTER_S
from streamq.client.write.permit import Permit
from streamq.errors import Timeout, UsageError
from streamq.protocol import messages as p
from streamq.protocol.messages import Drop, Drops, TagChanges

_log = logging.getLogger(__name__)


class Appended(NamedTuple):
    """One chunk of a field, where it starts, and the policy version that wrote it."""

    value: Any
    offset: int
    version: int | None


async def tag_changes(
    channel: StreamChannel, stream: str, since: object, wait: bool, timeout: float | None
) -> TagChanges:
    if not (since is None or (isinstance(since, str) and since.isascii() and len(since) <= 64)):
        raise UsageError(f"since= takes the cursor of an earlier listing, not {since!r:.80}")
    return TagChanges(*await channel.call(p.ListTags(0, stream, timeout, since, wait)))


async def drops(channel: StreamChannel, stream: str, since: Any, wait: bool, timeout: float | None) -> Drops:
    found, cursor, missed = await channel.call(p.ListDrops(0, stream, timeout, _count(since, "since", 0), wait))
    return Drops([Drop(*drop) for drop in found], cursor, missed)


@contextlib.asynccontextmanager
async def paced(permit: Permit, samples: Any, timeout: float | None) -> AsyncIterator[int]:
    """If the block raises, what it leaves unfinished is abandoned."""
    request, failed = p.Pace(0, permit.stream, timeout, _count(samples, "samples", 1)), True
    try:
        version = await _patiently(permit.channel.call, request)
        permit.id = request.id
        yield version
        permit.id, failed = None, False
    finally:
        permit.channel.withdraw(request.id, failed=failed)


async def follow(
    channel: StreamChannel, read: Callable[[p.Call], Awaitable[Contents | None]], request: p.Follow
) -> AsyncGenerator[Appended, None]:
    request.follower = channel.new_id()
    try:
        while contents := await _patiently(read, request):
            plan, values = contents.plan, contents.build(request.field)
            for row, (tags, only_version) in enumerate(zip(plan.tags, plan.versions, strict=True)):
                assert tags is not None
                first, stored, followed = tags["offset"], values[row], request.offset
                if "runs" not in tags:  # the row is one chunk, or a value that was put whole
                    start = max(first, followed)
                    yield Appended(stored[start - first :] if start > first else stored, start, only_version)
                for offset, length, version in p.chunks_in(tags.get("runs", ()), tags.get("versions", ()), first):
                    if (start := max(offset, followed)) < offset + length:
                        yield Appended(stored[start - first : offset + length - first], start, version)
                if tags["last"]:
                    return
                request = msgspec.structs.replace(request, offset=first + len(stored))
    finally:
        channel.withdraw(request.follower)


async def _patiently(call: Callable[[Any], Awaitable[Any]], request: p.Watch) -> Any:
    """With no timeout, a long wait is logged with its reason."""
    timeout, patience = request.timeout, COMPLAIN_AFTER_S
    while True:
        request.timeout = patience if timeout is None else timeout
        try:
            return await call(request)
        except Timeout as error:
            if timeout is not None:
                raise
            _log.warning("still waiting: %s", error)
            patience *= 2
        finally:
            request.timeout = timeout


def _count(value: Any, name: str, least: int) -> int:
    return check_integer(value, least, f"{name}= must be a whole number, {least} or more", UsageError)
