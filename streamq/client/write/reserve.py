"""Writing in place: the producer fills tensors that already are the unit."""

from __future__ import annotations

import asyncio
import contextlib
import weakref
from collections.abc import AsyncIterator, Mapping, Sequence
from operator import index
from typing import Any

import torch

from streamq.client.connection.link import Hold
from streamq.client.connection.stream_channel import StreamChannel
from streamq.client.write.coalescer import Coalescer, Write
from streamq.errors import CapacityError, EngineUnavailable, SchemaError, name_some
from streamq.protocol import messages as p
from streamq.units.pack import Draft
from streamq.units.regions import Blank

Spec = tuple[Sequence[int], torch.dtype]


def as_blanks(specs: Mapping[str, Spec], rows: int | None) -> dict[str, Blank]:
    """With `rows`, each shape begins with that dimension. Without, it is the shape of one sample."""
    blanks = {}
    for name, spec in specs.items():
        try:
            sizes, dtype = spec
            shape = (*([1] if rows is None else []), *map(index, sizes))
            if not isinstance(dtype, torch.dtype) or shape[0] != (rows or 1) or min(shape) < 0:
                raise ValueError
        except (TypeError, ValueError, IndexError):
            first = "" if rows is None else f", the shape beginning with the {rows} keys"
            raise SchemaError(f"field {name!r}: give (shape, torch dtype){first}, not {spec!r:.80}") from None
        blanks[name] = Blank(shape, dtype)
    return blanks


def _tensors(write: Write, draft: Draft, memory: memoryview, squeeze: bool) -> dict[str, torch.Tensor]:
    tensors = {}
    for name, blank in zip(write.names, write.values, strict=True):
        if type(blank) is Blank:
            start, end = draft.blueprint.regions[draft.layout.values[name]]
            count, shape = (end - start) // blank.dtype.itemsize, blank.shape[squeeze:]
            if count:  # `resize_`, as the base of a `view` would still refer to the memory after the block
                tensors[name] = torch.frombuffer(memory, dtype=blank.dtype, count=count, offset=start).resize_(shape)
            else:
                tensors[name] = torch.empty(shape, dtype=blank.dtype, device="cpu")
    return tensors


def _check_filled(tensors: dict[str, torch.Tensor], handed: dict[str, torch.Tensor]) -> None:
    if replaced := [name for name, tensor in tensors.items() if handed.get(name) is not tensor]:
        raise SchemaError(f"{name_some(replaced)} was replaced, not filled: write with out[name].copy_(value)")


@contextlib.asynccontextmanager
async def _in_private(
    coalescer: Coalescer, write: Write, timeout: float | None, squeeze: bool
) -> AsyncIterator[dict[str, torch.Tensor]]:
    """With no store on this host there is no shared memory to write in, so it is an ordinary put."""
    blanks = write.values
    write.values = tuple(
        torch.empty(value.shape, dtype=value.dtype, device="cpu") if type(value) is Blank else value for value in blanks
    )
    columns = zip(write.names, blanks, write.values, strict=True)
    tensors = {name: value[0] if squeeze else value for name, blank, value in columns if type(blank) is Blank}
    yield (handed := dict(tensors))
    _check_filled(tensors, handed)
    await coalescer.write(write, timeout)


@contextlib.asynccontextmanager
async def reservation(
    channel: StreamChannel, coalescer: Coalescer, write: Write, timeout: float | None, squeeze: bool
) -> AsyncIterator[dict[str, torch.Tensor]]:
    if not channel.link.attached:
        async with _in_private(coalescer, write, timeout, squeeze) as private:
            yield private
        return
    write.in_place = True
    try:
        commit, draft = await coalescer.write(write, timeout)
    except asyncio.CancelledError:
        if write.future.done() and not write.future.cancelled() and not write.future.exception():
            channel.link.send(p.GiveBack(write.future.result()[0].offset))
        raise
    link = channel.link
    # However the block ends, the space goes back only after the last tensor that refers to this view of it.
    memory = link.arena.writable[commit.offset : commit.offset + commit.nbytes]
    outlived, grant = weakref.ref(memory), Hold(link, p.GiveBack(commit.offset))
    grant.until_collected(memory)
    tensors = _tensors(write, draft, memory, squeeze)
    del memory
    try:
        handed = dict(tensors)
        yield handed
        _check_filled(tensors, handed)
    finally:
        with torch.no_grad():
            for tensor in tensors.values():
                tensor.set_()  # type: ignore[call-overload]
    copy_fits = 2 * commit.nbytes <= link.welcome.budget_bytes * 3 // 4
    if (memory := outlived()) is None and copy_fits and coalescer.is_writing(write.keys):  # type: ignore[assignment]
        grant.until_collected(memory := link.arena.writable[commit.offset : commit.offset + commit.nbytes])
    if memory is None:
        if channel.link is not link or not channel.connected:
            raise EngineUnavailable(f"the engine stopped while {name_some(write.keys)} was being written: put it again")
        channel.check()
        p.frame(commit)  # if it is too large, the space must still go back
        grant.farewell = None
        await coalescer.commit(commit, timeout)
        return
    # A view escaped the block and could change these bytes under a reader, or another write must go first: put a copy.
    if not copy_fits:
        raise CapacityError(f"a view of {name_some(write.keys)} outlives its reservation, and a copy would not fit")
    fields: dict[str, Any] = {
        **dict(zip(write.names, write.values, strict=True)),
        **_tensors(write, draft, memory, False),
    }
    copy = Write(channel.loop.create_future(), write.keys, fields, write.tags, write.versions, write.create, False)
    await coalescer.write(copy, timeout)
