"""Card to card: the life of a connection, and the router's way down when a path is missing or fails."""

import asyncio
import contextlib
import os

import pytest

import streamq
from streamq.devices import list_devices, open_device
from streamq.devices.collective import Link
from streamq.errors import DeviceError
from streamq.paths import collective, ipc, peers
from tests import support
from tests.paths.helpers import (
    Peer,
    assert_payloads,
    counting,
    fill,
    hbm_stats,
    names,
    paths_of,
    slot_on,
    threads_named,
)

BY = {"ipc": ["ipc", "h2d"], "collective": ["collective", "h2d"]}


def connections(client_or_stream, path):
    return len(client_or_stream._context.reader.router.drivers[path].peers)


def target_for(rig, path):
    return str(rig.other if path == "collective" else rig.device)


async def read(stream, device, keys, rounds=1):
    paths = set()
    for _ in range(rounds):
        batch = await stream.get(keys, into=slot_on(device))
        assert_payloads(batch, keys)
        paths |= paths_of(batch)
    return paths


@pytest.mark.parametrize("path", BY)
async def test_a_connection_is_made_on_first_use_kept_and_dropped_with_its_peer(rig, card, start, path, monkeypatch):
    made, sq, target = [], await start(paths=BY[path]), target_for(rig, path)
    module, name = (ipc, "import_block") if path == "ipc" else (collective, "Link")
    connect = getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args, **options: made.append(path) or connect(*args, **options))
    stream = await sq.stream("s", keep=True)
    peer = Peer(rig, sq, stream)
    await peer.run(fill, names(3))
    assert not made
    assert path in await read(stream, target, names(3), rounds=3)
    assert made == [path] and connections(sq, path) == 1
    peer.child.kill()
    await support.until_equal(lambda: connections(sq, path), 0)

    successor = Peer(rig, sq, stream)
    await successor.run(fill, ["next"])
    assert path in await read(stream, target, ["next"])
    await successor.leave()


@pytest.mark.parametrize("path", BY)
async def test_idle_connections_are_bounded(rig, card, client, kept, path, monkeypatch):
    target, environment = target_for(rig, path), dict(os.environ)
    monkeypatch.setattr(peers, "IDLE_MAX", 2)
    async with contextlib.AsyncExitStack() as stack:
        for key in names(4):
            owner = await stack.enter_async_context(streamq.connect(client.address, hbm="1MiB"))
            await fill(await owner.stream(kept.name), card, [key])
        async with streamq.connect(client.address, paths=BY[path]) as sq:
            assert path in await read(await sq.stream(kept.name), target, names(4), rounds=2)
            assert connections(sq, path) == 2
    assert dict(os.environ) == environment


async def pose_as(stream, device, host):
    """NCCL refuses two ranks on one card, unless it takes them for two hosts. It then joins them over loopback."""
    os.environ.update(NCCL_HOSTID=host, NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1", NCCL_RAS_ENABLE="0")
    open_device(device).identity = host


async def lose_every_link(stream, device):
    await support.until_equal(lambda: connections(stream, "collective") + threads_named("streamq-send"), 0)


async def test_two_peers_read_from_each_other_with_no_deadlock_and_one_outlives_the_other(rig, card, sq):
    stream, shared = await sq.stream("s", keep=True), card.startswith("cuda") and len(list_devices()) == 1
    a, b = (Peer(rig, sq, stream, device, paths=BY["collective"]) for device in (card, card if shared else rig.other))
    if shared:
        await asyncio.gather(a.run(pose_as, "a"), b.run(pose_as, "b"))
    await asyncio.gather(a.run(fill, names(2, "a"), 1 << 20), b.run(fill, names(2, "b"), 1 << 20))
    paths = await asyncio.gather(a.run(read, names(2, "b"), 8), b.run(read, names(2, "a"), 8))
    assert paths == [{"collective", "h2d"}] * 2 and await hbm_stats(sq, "demoted_bytes") == 0
    a.child.kill()
    await b.run(lose_every_link)
    await b.run(fill, ["later"])
    await b.leave()
    assert_payloads(await stream.get(["later", "b0"]))


async def test_a_large_batch_is_spread_over_links(rig, card, start, monkeypatch):
    target = str(rig.other)
    monkeypatch.setattr(collective, "_TRANSFER_BYTES_MAX", 256 << 10)
    sq = await start(hbm="8MiB", paths=BY["collective"])
    stream = await sq.stream("s", keep=True)
    await fill(stream, card, names(3), 700 << 10)
    with counting() as counts:
        assert "collective" in await read(stream, target, names(3))
    assert counts["p2p"] == 9 and 1 < connections(sq, "collective") <= 4


def refuse(*_, **__):
    raise DeviceError("out of order")


async def test_a_failed_path_gives_way_to_the_next_and_then_to_host_memory(rig, card, start, monkeypatch):
    target, sq = str(rig.other), await start(hbm="8MiB")
    stream = await sq.stream("s", keep=True)
    await fill(stream, card, names(2))
    await stream.finish()
    monkeypatch.setattr(ipc, "import_block", refuse)
    batch = await stream.get(names(2), into=slot_on(target))
    assert_payloads(batch, names(2))
    assert batch.paths[0].path == "collective" and "ipc failed: out of order" in batch.paths[0].reason
    assert await hbm_stats(sq, "demoted_bytes") == 0

    monkeypatch.setattr(Link, "_move_on_card", refuse)
    async with stream.consume(["x"], batch_size=2, device=target, timeout=30) as batches:
        assert_payloads(batch := await anext(batches), names(2))
    assert paths_of(batch) == {"h2d"} and "demoted first" in batch.paths[0].reason
    assert "collective failed" in batch.paths[0].reason and await hbm_stats(sq, "units") == 0
    assert await support.task_stats(sq, stream, "redelivered") == 0


async def test_a_pool_that_cannot_be_exported_is_read_through_host_memory(card, start, monkeypatch):
    monkeypatch.setattr("streamq.client.write.hbm_pool.export_block", refuse)
    stream = await (await start(hbm="8MiB")).stream("s", keep=True)
    await fill(stream, card, names(2))
    batch = await stream.get(names(2), into=slot_on(card))
    assert_payloads(batch, names(2))
    assert paths_of(batch) == {"h2d"} and "cannot export" in batch.paths[0].reason


async def test_one_batch_gathers_from_both_cards_and_the_host(rig, card, client, kept):
    sources = [card, str(rig.other), "cpu"]
    async with streamq.connect(client.address, hbm="1MiB") as one, streamq.connect(client.address, hbm="1MiB") as two:
        for index, key in enumerate(names(9)):
            writer = await [one, two, client][index % 3].stream(kept.name)
            await fill(writer, sources[index % 3], [key], 1000 + 8 * index)
        batch = await kept.get(names(9), into=slot_on(card))
    assert_payloads(batch, names(9))
    assert [choice.path for choice in batch.paths] == ["ipc", "ipc", "h2d"]
