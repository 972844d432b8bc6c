"""Batches between hosts by the real Mooncake, in its TCP mode."""

import asyncio
import gc
from pathlib import Path

import torch

from tests import support
from tests.cluster.rig import checked
from tests.fabric.helpers import ON, KiB, MiB, put, route, slot


async def test_batches_come_from_every_arena_straight_into_slots_that_are_registered_once(shared, watch):
    first, second, _, far = shared.hosts
    writers = await shared.streams(first, second, name="slots")
    client = await shared.connect(far, **ON)
    reader, keys = await client.stream("slots"), []
    for turn in range(4):
        for side, writer in enumerate(writers):
            keys += await put(writer, 2, MiB, f"{turn}-{side}-")
    await writers[0].finish()
    slots, got = [slot(5 * MiB), slot(5 * MiB)], []
    async with reader.consume(["x"], batch_size=4, into=client.register_buffers(slots)) as batches:
        async for batch in batches:
            got += checked(batch)
            assert batch["x"].values.data_ptr() in [each.data_ptr() for each in slots]
            assert route(batch)[0] == "fabric" and "from the arena straight into the buffer" in route(batch)[1]
    assert got == keys
    assert watch.registered == [5 * MiB] * 2
    assert watch.calls == [[MiB, MiB]] * 8  # one call for each holder in a batch, with an entry for each large value
    await shared.until_empty()
    for node in (await shared.counter("nodes")).values():
        assert node["bulk"]["sent_bytes"] < KiB
        assert node.get("fabric", {}).get("registered_bytes", 0) <= node["memory"]["resident_bytes"]
    for node in shared.nodes[:2]:
        libraries = Path(f"/proc/{node.process.pid}/maps").read_text()
        assert "mooncake" in libraries and "libtorch" not in libraries and "numpy" not in libraries

    del batch, batches
    await support.eventually(lambda: gc.collect() >= 0 and not watch.ranges)


async def test_what_is_not_on_the_fabric_comes_by_tcp_and_the_batch_says_why(shared, watch):
    on, off = await shared.streams(*shared.hosts[1:3], name="mixed", keep=True)
    (reader,) = await shared.streams(shared.hosts[3], name="mixed", connect={**ON, "paths": ["fabric"]})
    near, far, few = await put(on, 2, MiB, "on"), await put(off, 2, MiB, "off"), await put(on, 2, KiB, "few")

    async def get(keys, **options):
        batch = await reader.get(keys, **options)
        assert checked(batch) == keys
        return route(batch)

    path, reason = await get(far)
    assert path == "tcp" and "fabric declined: node 'host3' is not on the tcp fabric" in reason
    path, reason = await get(few)
    assert path == "tcp" and "as they are few" in reason
    assert not watch.engines  # nothing listens before it is needed
    path, reason = await get([near[0], *far, near[1]])
    assert path == "fabric" and "2.0 MiB by tcp, as node 'host3' is not on the tcp fabric" in reason

    whole = slot(8 * MiB)
    held = await reader.get(near, into=whole[: 4 * MiB])
    assert (await get(near, into=whole[MiB * 2 :]))[0] == "fabric"  # it overlaps a buffer that is registered
    assert checked(held) == near

    watch.refuses = lambda nbytes: True
    path, reason = await get(near, into=slot(3 * MiB))
    assert path == "tcp" and "the buffer cannot be registered" in reason
    watch.refuses = lambda nbytes: False
    assert (await get(near, into=slot(3 * MiB)))[0] == "fabric"  # declining costs no penalty


async def test_neighbouring_columns_are_one_entry_and_scattered_rows_never_overfill_a_queue(shared, watch):
    (writer,) = await shared.streams(shared.hosts[1], name="entries", keep=True)
    (reader,) = await shared.streams(shared.hosts[3], name="entries", connect=ON)
    columns = {name: torch.randn(3, 30_001) for name in "abcd"}
    await writer.put_many(["p", "q", "r"], columns)
    batch = await reader.get(["p", "q", "r"])
    assert all(torch.equal(batch[name].padded(), column) for name, column in columns.items())
    assert list(map(len, watch.calls)) == [1]

    watch.calls.clear()
    keys, rows = [str(row) for row in range(4500)], torch.randn(4500, 128)
    await writer.put_many(keys, {"x": rows})
    keys.reverse()
    asked = [keys, *(keys[start : start + 600] for start in range(6))]
    for some, batch in zip(asked, await asyncio.gather(*map(reader.get, asked)), strict=True):
        assert route(batch)[0] == "fabric" and torch.equal(batch["x"].values, rows[list(map(int, some))].flatten())
    assert sum(map(len, watch.calls)) == sum(map(len, asked))
    assert watch.most_in_flight <= 1024


async def test_a_card_takes_remote_host_memory_and_hbm_with_no_copy_on_the_host(card, runtime, shared, watch):
    name = f"cards-{runtime.vendor}"
    (producer,) = await shared.streams(shared.hosts[1], name=name, keep=True, connect={**ON, "hbm": "16MiB"})
    (reader,) = await shared.streams(shared.hosts[3], name=name, connect=ON)
    (plain,) = await shared.streams(shared.hosts[3], name=name)
    await shared.until("nodes", "host2", "hbm", "units", equals=0)  # an earlier test's are demoted as it closes
    before = await shared.counter("nodes", "host2", "hbm", "demoted_bytes")
    in_dram, in_hbm = await put(producer, 3, 2 * MiB, "dram"), await put(producer, 4, 256 * KiB, "hbm", card)
    await producer.put("both", {"x": support.payload("both", 64).to(card), "y": torch.arange(9), "uid": "u"})

    async def get(stream, keys, device=card):
        runtime.counts.clear()
        batch = await stream.get(keys, ["x"], into=slot(9 * MiB, device))
        staged_bytes = runtime.counts["h2d_bytes"]
        assert checked(batch) == keys
        return *route(batch), staged_bytes

    path, reason, staged_bytes = await get(reader, [*in_hbm[2:], *in_dram, in_hbm[0]])
    assert path == "fabric" and "from a producer's HBM and the arena straight into the buffer" in reason
    assert staged_bytes < KiB  # the offsets
    assert "from a producer's HBM straight" in (await get(reader, in_hbm, "cpu"))[1]
    both = await reader.get(["both"], into=slot(MiB, card))
    assert checked(both) and both["y"][0].tolist() == list(range(9)) and both["uid"] == ["u"]

    watch.refuses = lambda nbytes: nbytes == 9 * MiB
    path, reason, staged_bytes = await get(reader, [*in_dram, *in_hbm])
    assert path == "fabric" and "through pinned staging, as the buffer cannot be registered" in reason
    assert staged_bytes > 7 * MiB

    await shared.until("nodes", "host2", "hbm", "units", equals=2)
    assert await shared.counter("nodes", "host2", "hbm", "demoted_bytes") == before
    assert (await get(plain, in_hbm))[0] == "tcp"
    await shared.until("nodes", "host2", "hbm", "units", equals=1)
