"""What is written on one host is read on another, and only that crosses the network."""

import asyncio
import itertools

import numpy as np
import pytest
import torch

import streamq
from streamq.net.bulk import BulkConnection, BulkPool, OpenGrant
from streamq.paths import tcp
from tests import support
from tests.cluster.rig import TOKEN, KiB, MiB, checked
from tests.paths.helpers import assert_rows, on, paths_of, slot_on
from tests.support import assert_same, drain, fill, payload
from tests.units.strategies import DTYPES, noise

SMALL_AND_LARGE = pytest.mark.parametrize("scale", [1, 50_000], ids=["with-the-heads", "pulled"])


def sample(key, scale):
    seed = int(key[1:])
    return {
        **{f"{dtype}": noise([seed % 3, 2], dtype, seed) for dtype in DTYPES},
        "scalar": None if seed == 2 else torch.tensor(seed / 3, dtype=torch.bfloat16),
        "tokens": None if seed == 3 else torch.arange(scale * seed),
        "image": noise([seed, 2, 3], torch.float16, seed).transpose(0, 2),
        "nothing": None,
        "text": f"é雪🙂\0{key}" * scale,
        "nested": {"a": (seed, 2**70, b"\xff"), "b": [np.arange(seed), torch.ones(seed)]},
        "leaves": [{"same": torch.ones(7 * scale), "own": np.arange(scale) + seed}, b"b" * scale],
    }


async def write_across(writers, keys, scale):
    """Each sample's fields are on two nodes, in units of one row and of many."""
    rows = {key: sample(key, scale) for key in keys}
    names = list(rows[keys[0]])
    await writers[0].put_many(keys, {name: [rows[key][name] for key in keys] for name in names[::2]})
    for key, writer in zip(keys, itertools.cycle(writers[1:])):
        await writer.put(key, {name: rows[key][name] for name in names[1::2]})
    return rows


async def test_every_host_reads_what_every_host_wrote(shared):
    streams = await shared.streams(*shared.hosts, keep=True)
    for (writer, writing), size in itertools.product(enumerate(streams), (256, MiB)):
        keys = await fill(writing, 2, size, prefix=f"{writer}-{size}-")
        for reader, reading in enumerate(streams):
            batch = await reading.get(keys)
            assert checked(batch) == keys
            assert paths_of(batch) == {"shm" if reader == writer % 3 else "tcp"}  # the last host has no store
        await writing.delete(keys)
    await shared.until_empty()


@SMALL_AND_LARGE
async def test_every_kind_of_value_crosses(shared, scale):
    streams, keys = await shared.streams(*shared.hosts, keep=True), [f"k{i}" for i in range(6)]
    rows = await write_across(streams[1:], keys, scale)
    for stream, options in itertools.product(streams, ({}, {"copy": False}, {"into": slot_on("cpu")})):
        batch = await stream.get(order := ["k4", "k0", "k1", "k2", "k5", "k1", "k3"], **options)
        assert batch.keys == order
        assert_rows(batch, rows.get, "cpu")
    del batch
    await streams[0].delete(keys)
    await shared.until_empty()


@SMALL_AND_LARGE
async def test_batches_land_in_a_cards_slot(rig, shared, scale):
    card, keys = str(rig.device), [f"k{i}" for i in range(6)]
    streams = await shared.streams(*shared.hosts[1:], keep=True)
    rows = await write_across(streams, keys, scale)
    for task, stream in enumerate(streams):
        slots, seen = streamq.Buffers([slot_on(card), slot_on(card)]), []
        async with stream.consume(rows["k0"], task=f"t{task}", batch_size=3, into=slots, timeout=30) as batches:
            for _ in range(2):
                assert_rows(batch := await anext(batches), rows.get, card)
                assert "tcp" in paths_of(batch)
                seen += batch.keys
        assert seen == keys
    await streams[0].delete(keys)


async def test_a_cards_tensors_are_put_from_any_host_and_read_on_another(rig, shared):
    card, (_, a, b, bare) = str(rig.device), shared.hosts
    *writers, reader = await shared.streams(a, bare, b, connect={"hbm": "8MiB"})
    for index, key in enumerate(keys := [f"k{i}" for i in range(6)]):
        await writers[index % 2].put(key, {"x": on(card, payload(key, 256 * KiB))})
    await shared.until("nodes", a.name, "hbm", "used_bytes", equals=3 * 256 * KiB)
    await reader.finish()
    assert await drain(reader, device=card) == keys
    await shared.until_empty()


@SMALL_AND_LARGE
async def test_chunks_shared_fields_and_layouts_cross(shared, scale):
    streams, keys = await shared.streams(*shared.hosts, keep=True), ["k0", "k1", "k2"]
    prompt, whole = torch.arange(3 * scale), {key: payload(key, 8 * scale * (4 + i)) for i, key in enumerate(keys)}
    await streams[1].put_shared(keys, {"prompt": prompt, "uid": "p7"})
    for key in keys:
        for version, chunk in enumerate(whole[key].tensor_split(4)):
            if version:  # each is another client, so it reads what it goes on from
                await streams[version].get([key])
            await streams[version].append(key, {"x": chunk, "text": f"{version}"}, version=version, seal=version == 3)
    for (index, stream), layout in itertools.product(enumerate(streams), ("ragged", "padded", "packed")):
        fields, task = ["prompt", "uid", "x", "text"], f"{index}{layout}"
        async with stream.consume(fields, task=task, batch_size=3, layout=layout, timeout=30) as batches:
            batch = await anext(batches)
            assert_same([batch["x"][i] for i in range(3)], list(whole.values()))
            assert_same([batch["prompt"][i] for i in range(3)], [prompt] * 3)
            assert (batch["text"], batch["uid"]) == (["0123"] * 3, ["p7"] * 3)
            assert [chunk.version for chunk in batch.chunks("x")[0]] == [0, 1, 2, 3]
            if layout == "ragged":
                assert len(batch.shared("prompt")[0]) == 1
            if layout == "padded":
                assert not batch["x"].values[0, 4 * scale :].any()
    await streams[0].delete(keys)
    await shared.until_empty()


async def test_a_field_is_followed_from_another_host(shared):
    writer, near, bare = await shared.streams(*shared.hosts[1:], keep=True)

    async def follow(stream):
        return [value async for value, _, _ in stream.follow("k", "x", timeout=30)]

    following = asyncio.gather(follow(near), follow(bare))
    for index, chunk in enumerate(payload("k", MiB).chunk(4)):
        await writer.append("k", {"x": chunk}, seal=index == 3)
    for chunks in await following:
        assert_same(torch.cat(chunks), payload("k", MiB))
    await writer.delete(["k"])
    await shared.until_empty()


async def test_writing_in_place_works_with_a_store_and_without(shared):
    *writers, reader = await shared.streams(shared.hosts[1], shared.hosts[3], shared.hosts[2])
    for key, writer in zip("ab", writers, strict=True):
        async with writer.reserve(key, {"x": ((MiB // 8,), torch.int64)}) as out:
            out["x"].copy_(payload(key, MiB))
    await reader.finish()
    assert await drain(reader) == ["a", "b"]


@pytest.mark.parametrize("behind_a_put", [False, True])
async def test_a_reservation_that_is_cancelled_as_it_is_replicated_keeps_its_order(shared, behind_a_put):
    async def write(stream):
        async def reserve():
            async with stream.reserve("k", {"x": ((MiB,), torch.int64)}) as out:
                out["x"].zero_()
                if behind_a_put:
                    await stream.submit("k", {"x": payload("before", 2 * MiB)})
                asyncio.current_task().cancel()

        await asyncio.wait([asyncio.ensure_future(reserve())])
        await stream.put("k", {"x": payload("k")})
        await stream.put("behind", {"x": payload("behind", 16 * MiB)})
        return checked(await stream.get(["k"]))

    (stream,) = await shared.streams(shared.hosts[1], keep=True, replicas=2)
    assert await shared.run(shared.hosts[1], write(stream.target)) == ["k"]
    await stream.delete(["k", "behind"])
    await shared.until_empty()


async def test_only_the_requested_fields_and_rows_move_and_none_through_the_catalog(shared):
    head, a, b, bare = shared.hosts
    writer, *readers = await shared.streams(a, b, bare, keep=True)
    keys = [f"k{i}" for i in range(8)]
    columns = {"x": [payload(key, MiB) for key in keys], "other": torch.ones(8, MiB // 4), "text": ["a" * MiB] * 8}
    before = sum(a.traffic())
    await writer.put_many(keys, columns)
    assert sum(a.traffic()) - before < MiB // 4
    for host, reader in zip((b, bare), readers, strict=True):
        received, passed = host.traffic()[0], sum(head.traffic())
        assert checked(await reader.get(keys[2:6], ["x"])) == keys[2:6]
        assert 4 * MiB < host.traffic()[0] - received < 5 * MiB
        assert sum(head.traffic()) - passed < MiB // 4
    await writer.delete(keys)


async def test_a_shared_value_crosses_once(shared):
    _, a, b, _ = shared.hosts
    writer, reader = await shared.streams(a, b, keep=True)
    await writer.put_shared(keys := list("abcdefgh"), {"image": payload("image", MiB)})
    received = b.traffic()[0]
    assert_same(list((await reader.get(keys))["image"]), [payload("image", MiB)] * 8)
    assert b.traffic()[0] - received < 2 * MiB
    await writer.delete(keys)


async def test_equal_values_cross_once_and_integers_cross_narrow(shared):
    _, a, b, bare = shared.hosts
    rows = [
        {"m": {"p": noise([MiB // 4], torch.float32, 1), "png": b"p" * MiB}, "e": torch.full([MiB // 8], i)}
        for i in range(8)
    ]
    for writing, options in (a, {}), (bare, {}), (a, {"replicas": 2}):
        writer, reader = await shared.streams(writing, b, keep=True, **options)
        sent, received, keys = writing.traffic()[1], sum(b.traffic()), list("abcdefgh")
        for key, row in zip(keys, rows, strict=True):
            await writer.put(key, row)
        assert writing.traffic()[1] - sent < 4 * MiB
        batch = await reader.get(keys)
        assert sum(b.traffic()) - received < 4 * MiB  # of 24
        assert_same([batch["m"], list(batch["e"])], [[row["m"] for row in rows], [row["e"] for row in rows]])
        assert_same(list((await reader.get(keys[:2], [("m", "p")]))["m", "p"]), [rows[0]["m"]["p"]] * 2)
        await writer.delete(keys)
    await shared.until_empty()


@pytest.mark.parametrize("nbytes", [KiB, MiB])
async def test_replica_ranks_on_one_node_fetch_once(shared, nbytes):
    _, a, b, _ = shared.hosts
    writer, *ranks = await shared.streams(a, b, b, b)
    options = {"batch_size": 4, "rank": 0, "world_size": 1, "replica_size": 3}
    draining = asyncio.gather(*(drain(rank, replica_rank=i, **options) for i, rank in enumerate(ranks)))
    await support.until_equal(lambda: consumers(shared, writer), 3)
    received = b.traffic()[0]
    keys = await fill(writer, 8, nbytes)
    await writer.finish()
    assert await draining == [keys] * 3
    assert b.traffic()[0] - received < 8 * nbytes + MiB
    await shared.until_empty()


async def consumers(cluster, stream):
    return (await cluster.stats())["streams"][stream.name]["tasks"].get("default", {}).get("consumers")


async def test_consumers_get_their_own_nodes_samples_first(shared):
    a, b = await shared.streams(*shared.hosts[1:3], keep=True)
    for index in range(4):
        await fill(a, 1, prefix=f"a{index}")
        await fill(b, 1, prefix=f"b{index}")
    await a.finish()
    assert "".join(key[0] for key in await drain(b, task="local", selector="local")) == "bbbbaaaa"
    await a.delete([f"{name}{index}0" for name in "ab" for index in range(4)])


async def test_ranks_get_their_own_nodes_share_of_a_batch(shared):
    a, b = await shared.streams(*shared.hosts[1:3])
    ranks = asyncio.gather(*(drain(s, batch_size=8, rank=rank, world_size=2) for rank, s in enumerate((b, a))))
    await support.until_equal(lambda: consumers(shared, a), 2)
    on_a, on_b = await fill(a, 4, prefix="a"), await fill(b, 4, prefix="b")
    await a.finish()
    assert await ranks == [on_b, on_a]


async def test_rows_are_read_rightly_after_their_neighbours_were_cut_out(shared):
    _, a, b, _ = shared.hosts
    writer, reader = await shared.streams(a, b, keep=True)
    await writer.put_many(keys := [f"k{i}" for i in range(16)], {"x": [payload(key, 128 * KiB) for key in keys]})
    await reader.delete(set(keys) - set(kept := ["k3", "k9", "k10"]))

    async def was_cut():
        return 0 < await shared.counter("nodes", a.name, "memory", "used_bytes") < MiB

    await support.eventually(was_cut)
    assert checked(await reader.get(kept)) == checked(await writer.get(kept)) == kept
    await reader.delete(kept)
    await shared.until_empty()


async def test_the_first_megabyte_on_each_of_twenty_fresh_connections(shared):
    (writer,) = await shared.streams(shared.hosts[1], keep=True)
    for key in (keys := await fill(writer, 20, MiB)):
        async with shared.on(shared.hosts[2], streamq.connect(shared.address, token=TOKEN)) as sq:
            assert checked(await (await sq.stream(writer.name)).get([key])) == [key]
    await writer.delete(keys)


async def test_a_large_read_is_striped_over_a_few_connections(shared, monkeypatch):
    monkeypatch.setattr(tcp, "_STREAMS", 4)
    writer, reader = await shared.streams(shared.hosts[1], bare := shared.hosts[3], keep=True)
    sizes = {"a": 5 * MiB + 8, "b": 8, "c": 3 * MiB - 24, "d": MiB}  # stripes end in the middle of rows
    for key, nbytes in sizes.items():
        await writer.put(key, {"x": payload(key, nbytes)})
    pulled, pull = [], OpenGrant.pull
    monkeypatch.setattr(OpenGrant, "pull", lambda grant, *x, **y: (pulled.append(grant), pull(grant, *x, **y)))
    for keys in itertools.islice(itertools.permutations(sizes), 0, None, 5):
        assert checked(await reader.get(keys)) == list(keys)
    assert len(set(pulled)) == 5 * 4
    assert bare.tool("ss", "-tnH", "dst", shared.hosts[1].ip).count("\n") <= 4
    await writer.delete(sizes)
    await shared.until_empty()


async def test_thousands_of_scattered_rows_come_in_one_request(shared, monkeypatch):
    writer, reader = await shared.streams(*shared.hosts[1:3], keep=True)
    keys, rows = [f"k{i}" for i in range(3000)], payload("rows", 3000 * KiB).view(3000, -1)
    await writer.put_many(keys, {"x": rows}, tags=[{"long": key * 80} for key in keys])  # more than a control frame
    sent, send = [], BulkConnection.send
    monkeypatch.setattr(
        BulkConnection,
        "send",
        lambda connection, message: (sent.append(type(message).__name__), send(connection, message)),
    )
    batch = await reader.get(keys[::-2])
    assert_same(batch["x"].values, rows.flip(0)[::2].flatten())
    assert batch.tags == [{"long": key * 80} for key in keys[::-2]] and sent == ["Open", "Pull", "Done"]
    await writer.delete(keys)


async def test_a_host_with_no_store_pushes_only_its_large_units(shared, monkeypatch):
    writer, reader = await shared.streams(shared.hosts[3], shared.hosts[1], keep=True)
    pushed, push, keys = [], BulkPool.push, []
    monkeypatch.setattr(BulkPool, "push", lambda *args: (pushed.append(sum(map(len, args[3])) // KiB), push(*args)))
    for nbytes in (8, 300 * KiB, 400 * KiB, 8, 257 * KiB):  # a control frame holds 256 KiB
        keys += await fill(writer, 2, nbytes, f"{len(keys)}-")
    assert pushed == [400, 400] and checked(await reader.get(keys)) == keys
    await writer.delete(keys)
    await shared.until_empty()


async def test_all_of_a_batchs_holders_are_asked_at_once(shared):
    *writers, reader = await shared.streams(*shared.hosts[1:], keep=True)
    keys = [key for index, writer in enumerate(writers) for key in await fill(writer, 1, MiB, f"{index}-")]
    bare, holders = shared.hosts[3], shared.hosts[1:3]
    for slow, other in itertools.permutations(holders):
        sent = other.traffic()[1]
        bare.filter(("input", f"ip saddr {slow.ip} meta l4proto tcp quota over 256 kbytes drop"))
        reading = asyncio.ensure_future(reader.get(keys))
        await support.eventually(lambda other=other, sent=sent: other.traffic()[1] - sent > MiB)
        assert not reading.done()
        bare.heal()
        assert checked(await reading) == keys
    await reader.delete(keys)
