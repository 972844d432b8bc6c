"""Samples of every kind, producers that own HBM, and a count of transfers that also works on real cards."""

import asyncio
import collections
import contextlib
import threading

import pytest
import torch

import streamq
from streamq.devices import Device
from streamq.devices.collective import Link
from streamq.units.values import tensor_bytes
from tests.support import assert_same, payload


def on(device, value):
    """Moved as bytes, since an NPU does not copy every dtype."""
    if not isinstance(value, torch.Tensor):
        return value
    if not value.numel():
        return torch.empty(value.shape, dtype=value.dtype, device=device)
    return tensor_bytes(value).to(device).view(value.dtype).view(value.shape)


def assert_rows(batch, expected, device):
    """`expected(key)` gives a sample's fields on the host."""
    for row, key in enumerate(batch.keys):
        for name, value in expected(key).items():
            if value is None:
                assert not batch.valid(name)[row], (key, name)
                continue
            got = batch[name][row]
            if isinstance(value, torch.Tensor):
                assert str(got.device) == str(device), (key, name)
            assert_same(on("cpu", got), value)


def paths_of(batch):
    return {choice.path for choice in batch.paths}


def names(count, prefix="k"):
    return [f"{prefix}{i}" for i in range(count)]


async def fill(stream, device, keys, nbytes=4096):
    """One unit for each key, with its `payload` as field "x"."""
    for key in keys:
        await stream.put(key, {"x": payload(key, nbytes).to(device)})


def assert_payloads(batch, keys=None):
    assert keys is None or batch.keys == keys
    for key, row in zip(batch.keys, batch["x"], strict=True):
        assert len(row) and torch.equal(row.cpu(), payload(key, row.nbytes)), key


def slot_on(device, nbytes=8 << 20):
    return torch.empty(nbytes, dtype=torch.uint8, device=device)


async def hbm_stats(sq, counter):
    return (await sq.stats())["hbm"][counter]


async def times_out_with(waiting, cause):
    """On a loaded machine the engine may be too slow to give the cause, so ask until it does."""
    with pytest.raises(streamq.Timeout) as raised:
        await waiting
    return cause in str(raised.value)


async def batch_or_none(batches):
    with contextlib.suppress(streamq.Timeout):
        return await anext(batches)


def threads_named(name):
    return sum(thread.name == name for thread in threading.enumerate())


@contextlib.contextmanager
def counting():
    """This process's transfers, by direction, while the block runs."""
    counts, copy, recv = collections.Counter(), Device.copy, Link.recv

    def counted_copy(self, target, source, stream):
        kind = "h2d" if source.is_cpu else "d2h" if target.is_cpu else "p2p"
        counts.update({kind: 1, f"{kind}_bytes": source.numel()})
        copy(self, target, source, stream)

    def counted_recv(self, tensor, **options):
        counts.update(p2p=1, p2p_bytes=tensor.numel())
        recv(self, tensor, **options)

    Device.copy, Link.recv = counted_copy, counted_recv
    try:
        yield counts
    finally:
        Device.copy, Link.recv = copy, recv


async def _obey(pipe, address, name, device, options):
    async with streamq.connect(address, **options) as sq:
        stream = await sq.stream(name)
        while (order := await asyncio.to_thread(pipe.recv)) is not None:
            pipe.send(await order[0](stream, device, *order[1:]))
    pipe.send("closed")


class Peer:
    """A client in another process. `await peer.run(function, *args)` awaits `function(stream, device, *args)` there."""

    def __init__(self, rig, sq, stream, device=None, **options):
        options = {"hbm": "32MiB", **options}
        self.child = rig.spawn(_obey, sq.address, stream.name, str(device or rig.device), options)

    async def run(self, function, *args):
        self.child.send((function, *args))
        return await asyncio.to_thread(self.child.recv)

    async def leave(self):
        self.child.send(None)
        assert await asyncio.to_thread(self.child.recv) == "closed"
