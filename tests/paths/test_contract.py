"""One contract, over every path and tier, on the stand-ins and on every real card."""

import asyncio
import contextlib
import functools
import uuid
from typing import NamedTuple

import numpy as np
import pytest
import torch

import streamq
from streamq.devices import open_device
from streamq.paths import pins
from streamq.units.dtypes import _BY_NAME as DTYPES
from tests import support
from tests.paths.helpers import Peer, assert_payloads, assert_rows, counting, names, on, paths_of, slot_on


class Way(NamedTuple):
    source: str  # "cpu" or "card"
    tier: str
    target: str  # "cpu", "card" or "other"
    path: str
    says: str = ""
    pinnable: bool = True
    child: bool = False


WAYS = {
    "shm": Way("cpu", "dram", "cpu", "shm"),
    "h2d-direct": Way("cpu", "dram", "card", "h2d", "straight from the pinned arena"),
    "h2d-staged": Way("cpu", "dram", "card", "h2d", "through pinned staging", pinnable=False),
    "d2h-direct": Way("card", "dram", "cpu", "shm"),
    "d2h-staged": Way("card", "dram", "cpu", "shm", pinnable=False),
    "ipc-same-process": Way("card", "hbm", "card", "ipc", "own card"),
    "ipc-same-process-other-card": Way("card", "hbm", "other", "ipc", "another card"),
    "ipc-same-card": Way("card", "hbm", "card", "ipc", "own card", child=True),
    "ipc-other-card": Way("card", "hbm", "other", "ipc", "another card", child=True),
    "collective": Way("card", "hbm", "other", "collective", "another card", child=True),
    "hbm-to-host": Way("card", "hbm", "cpu", "shm", child=True),
    "ssd-to-host": Way("card", "ssd", "cpu", "shm"),
    "ssd-to-card": Way("card", "ssd", "card", "h2d"),
}


class Blocking:
    """The blocking API behind the asynchronous one's face, so that one test serves both."""

    def __init__(self, inner):
        self._inner, self.name = inner, inner.name

    def __getattr__(self, name):
        async def call(*args, **options):
            return getattr(self._inner, name)(*args, **options)

        return call

    @contextlib.asynccontextmanager
    async def consume(self, *args, **options):
        async def each():
            for batch in batches:
                yield batch

        with self._inner.consume(*args, **options) as batches:
            yield each()


class Trip(NamedTuple):
    way: Way
    sq: object
    stream: object
    write: object  # `await write(function, *args)` awaits `function(stream, device, *args)` in the producer
    target: str


@pytest.fixture(scope="module")
def spilling_address(tmp_path_factory):
    with support.serve("--memory", "16MiB", "--spill-dir", tmp_path_factory.mktemp("spill")) as engine:
        yield engine.address


@pytest.fixture(scope="module")
def roomy_address():
    with support.serve("--memory", "512MiB") as engine:
        yield engine.address


@pytest.fixture
def api():
    return "async"


@pytest.fixture(params=WAYS)
async def trip(request, rig, card, no_leaks, roomy_address, spilling_address, api, monkeypatch):
    way, name = WAYS[request.param], uuid.uuid4().hex
    source = card if way.source == "card" else "cpu"
    target = str(rig.other) if way.target == "other" else card if way.target == "card" else "cpu"
    address = spilling_address if way.tier == "ssd" else roomy_address
    options = {"paths": ["shm", "h2d", way.path], "hbm": "32MiB" if way.tier == "hbm" and not way.child else None}
    if not way.pinnable:
        monkeypatch.setattr(pins, "register_host", lambda *_: False)
    async with contextlib.AsyncExitStack() as stack:
        sq = await stack.enter_async_context(streamq.connect(address, **options))
        stream, ballast = await sq.stream(name, keep=True), await sq.stream(f"{name}-ballast", keep=True)
        if api == "sync":
            stream = Blocking(stack.enter_context(streamq.sync.connect(address, **options)).stream(name))
        peer = Peer(rig, sq, stream) if way.child else None

        async def write(function, *args):
            result = await (peer.run(function, *args) if peer else function(stream, source, *args))
            stats = await sq.stats()
            assert (stats["hbm"]["units"] > 0) == (way.tier == "hbm")
            if way.tier == "ssd":  # what has been read and is older leaves first, and a hot unit last
                for key in names(20):
                    await ballast.put(key, {"x": torch.zeros(1 << 20, dtype=torch.uint8)})
                await ballast.delete(names(20))
            return result

        yield Trip(way, sq, stream, write, target)
        await stream.delete(names(256))
        if peer:
            await peer.leave()
        support.check_accounts(await sq.stats())


@functools.cache
def sample(key):
    i, bits = int(key[1:]), support.payload(key, 256).view(torch.uint8)
    fields = {
        name: (bits[: 16 * (i % 4)] & (1 if dtype is torch.bool else 255)).view(dtype)
        if i % 4
        else bits.view(dtype)[:0]
        for name, dtype in DTYPES.items()
    }
    return fields | {
        "large": support.payload(key, 100_000 + 8 * i),
        "score": None if i % 3 == 1 else torch.tensor(i / 7),
        "done": torch.tensor(i % 2 == 0),
        "maybe": None if i % 3 == 2 else torch.arange(i + 1, dtype=torch.int16),
        "image": torch.arange(6 * (i % 3), dtype=torch.float64).view(2, i % 3, 3),
        "transposed": torch.arange(12.0 + 4 * i).view(-1, 4).T,
        "strided": torch.arange(10 + i)[::3],
        "host": torch.full((i + 1,), i),
        "text": f"t{i}",
        "nested": {"a": (i, None, b"\0"), "t": torch.ones(2), "n": np.arange(3)},
        "nothing": None,
    }


def placed(key, device):
    i, fields = int(key[1:]), {name: on(device, value) for name, value in sample(key).items()}
    return fields | {
        "transposed": torch.arange(12.0 + 4 * i).to(device).view(-1, 4).T,
        "strided": torch.arange(10 + i).to(device)[::3],
        "host": sample(key)["host"],
        "nested": sample(key)["nested"] | {"t": torch.ones(2).to(device if i == 4 else "cpu")},  # its unit leaves HBM
    }


async def put_every_way(stream, device):
    rows = [placed(key, device) for key in names(6)]
    await stream.put_many(names(4), {name: [row[name] for row in rows[:4]] for name in rows[0]})
    await stream.put("k4", rows[4])
    await stream.submit("k5", rows[5])
    for row in rows:  # the caller may change its tensors at once
        row["large"].zero_() if device != "cpu" else None
    await stream.finish()


@pytest.mark.parametrize("api", ["async", "sync"])
async def test_every_dtype_and_kind_of_value_arrives_bit_for_bit(trip):
    await trip.write(put_every_way)
    slots = [slot_on(trip.target, 1 << 20) for _ in range(3)]
    batch = await trip.stream.get(keys := ["k5", "k0", "k1", "k2", "k3", "k4", "k0"], into=slots.pop())
    assert batch.keys == keys and batch.paths[0].path == trip.way.path and trip.way.says in batch.paths[0].reason
    assert_rows(batch, sample, trip.target)
    assert batch["maybe"].offsets.tolist() == [0, 0, 1, 3, 3, 7, 12, 13]

    seen, into = [], trip.sq.register_buffers(slots)
    async with trip.stream.consume(list(sample("k0")), batch_size=2, into=into, timeout=30) as batches:
        async for batch in batches:
            assert trip.way.path in paths_of(batch)
            assert_rows(batch, lambda key: {name: sample(key)[name] for name in ("large", "score")}, trip.target)
            seen += batch.keys
    assert seen == names(6)


async def put_from_a_side_stream(stream, device):
    values = [support.payload(key, 300_000).to(device) for key in names(3)]
    card = open_device(device) if device != "cpu" else None
    # Nothing else runs on this loop, so the stream can stay current across the awaits.
    with card.on(card.stream()) if card else contextlib.nullcontext():
        await stream.put("k0", {"x": values[0] + 0})
        await stream.put_many(["k1"], {"x": (values[1] + 0)[None]})
        await stream.submit("k2", {"x": values[2] + 0})
    await stream.finish()


async def test_a_put_waits_for_the_stream_that_makes_its_tensors(trip):
    await trip.write(put_from_a_side_stream)
    async with trip.stream.consume(["x"], batch_size=3, device=trip.target, timeout=30) as batches:
        assert_payloads(await anext(batches), names(3))


async def put_table(stream, device, rows, fields):
    """1 MiB, however it is divided."""
    block = support.payload("table", 1 << 20).to(device).view(rows, fields, -1)
    with counting() as counts:
        await asyncio.gather(
            *(
                stream.put(key, dict(zip(names(fields, "f"), block[i], strict=True)))
                for i, key in enumerate(names(rows))
            )
        )
    return counts


@pytest.mark.parametrize(("rows", "fields"), [(2, 1), (64, 16)])
async def test_transfers_do_not_grow_with_samples_or_fields(trip, rows, fields):
    way, written = trip.way, await trip.write(put_table, rows, fields)
    units = 1 if way.tier != "ssd" else 2 if rows == 2 else 4  # a small engine caps a unit at 512 KiB
    assert written["d2h"] in (range(1, units + 1) if way.source == "card" and way.tier != "hbm" else [0])
    demoted = (await trip.sq.stats())["hbm"]["demoted_bytes"]
    with counting() as read:
        batch = await trip.stream.get(names(rows), into=slot_on(trip.target))
    got = torch.stack([batch[name].values.cpu().view(rows, -1) for name in names(fields, "f")], 1)
    assert torch.equal(got.view(-1), support.payload("table", 1 << 20))
    # One for the values, one for the offsets, and one more where the values straddle two pinned chunks.
    assert read["h2d"] + read["p2p"] <= units + 2 and not read["d2h"]
    if way.path in ("ipc", "collective"):
        assert read["h2d_bytes"] == 8 * (rows + 1) * fields  # only the offsets come from the host
        assert (await trip.sq.stats())["hbm"]["demoted_bytes"] == demoted
