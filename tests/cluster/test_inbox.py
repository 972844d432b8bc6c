"""A small get from one other node is answered by that node, and in the usual way if that fails."""

import asyncio
import select
import signal
import socket

import pytest
import torch

import streamq
from streamq.client.connection import inbox
from streamq.net.bulk import BulkConnection
from tests.cluster.rig import KiB, MiB, checked
from tests.support import eventually, fill, payload


@pytest.fixture
def sent(monkeypatch):
    """The requests that this process makes of holders."""
    names, send = [], BulkConnection.send
    monkeypatch.setattr(BulkConnection, "send", lambda *x: (names.append(type(x[1]).__name__), send(*x)))
    monkeypatch.setattr(inbox, "_TICK_S", 60)
    return names


async def listening(reader, keys):
    """Its inbox, once the node with these keys is connected to that."""
    box = reader.target._channel.inbox
    for _ in range(2):  # the first leaves an idle connection
        assert checked(await reader.get(keys)) == keys
    await eventually(lambda: box._nodes)
    return box


@pytest.mark.parametrize(("holder", "host"), [(1, 2), (0, 1), (1, 0), (2, 3)])
async def test_the_holder_is_not_asked_and_keeps_nothing_pinned(shared, sent, holder, host):
    writer, reader = await shared.streams(shared.hosts[holder], shared.hosts[host], keep=True)
    keys = await fill(writer, 3)
    await writer.put("wide", {"x": payload("wide", MiB), "text": "é"}, tags={"n": 1})
    (connection,) = (await listening(reader, keys))._connections.values()
    connection.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 64 * KiB)  # so that the holder has to wait
    sent.clear()
    assert checked(await reader.get(order := ["k2", "k0", "k2"], copy=False)) == order
    batch = await reader.get(["wide"], into=torch.empty(2 * MiB, dtype=torch.uint8))
    assert (checked(batch), batch["text"], batch.tags, sent) == (["wide"], ["é"], [{"n": 1}], [])
    await writer.delete([*keys, "wide"])
    with pytest.raises(streamq.SampleNotFound):
        await reader.get(keys)
    await shared.until_empty()


async def test_a_value_that_is_replaced_meanwhile_comes_whole(shared, sent):
    writer, reader = await shared.streams(*shared.hosts[1:3], keep=True)
    await listening(reader, keys := await fill(writer, 1))
    await writer.put("hot", {"y": torch.full([MiB // 4], 0.5)})
    for number in range(1, 20):
        *batches, _ = await asyncio.gather(
            reader.get(["hot"]), reader.get(["hot"]), writer.put("hot", {"y": torch.full([MiB // 4], number + 0.5)})
        )
        assert all(batch["y"][0].unique().tolist() in ([number - 0.5], [number + 0.5]) for batch in batches)
    await writer.delete([*keys, "hot"])
    await shared.until_empty()


async def test_a_row_that_is_far_longer_than_its_neighbours_is_declined_and_then_pulled(shared, sent):
    writer, reader = await shared.streams(*shared.hosts[1:3], keep=True)
    keys = [f"k{i}" for i in range(8)]
    await writer.put_many(keys, {"x": [payload(key, 400 * KiB * (key < "k4") + 8) for key in keys]})
    await listening(reader, keys[-1:])
    sent.clear()
    assert checked(await reader.get(keys[:4])) == keys[:4] and sent == ["Open", "Pull", "Done"]
    await writer.delete(keys)


async def test_a_delivery_that_is_lost_or_a_plan_that_is_late_is_asked_for_again(shared, monkeypatch):
    monkeypatch.setattr(inbox, "_TICK_S", 0.05)
    writer, reader = await shared.streams(shared.hosts[1], host := shared.hosts[2], keep=True)
    small, large = await fill(writer, 1), await fill(writer, 1, 2 * MiB, "large")
    (connection,) = (await listening(reader, small))._connections.values()
    host.cut(port=connection.socket.getsockname()[1])
    try:
        assert checked(await reader.get(small)) == small
    finally:
        host.heal()
    box, catalog = await listening(reader, small), shared.nodes[0].process
    catalog.send_signal(signal.SIGSTOP)
    try:
        reading = reader.get(large)
        await eventually(lambda: reading.done() or not box._nodes)
    finally:
        catalog.send_signal(signal.SIGCONT)
    assert checked(await reading) == large
    await writer.delete(small + large)
    await shared.until_empty()


async def test_deliveries_are_counted(shared):
    async def reads():
        return (await shared.stats())["activity"]["paths"]["tcp"]["reads"]

    async def counted():
        return await reads() >= before + 3

    writer, reader = await shared.streams(*shared.hosts[1:3], keep=True)
    await listening(reader, keys := await fill(writer, 1))
    await reader.list_tags()  # which follows the release
    before = await reads()
    for _ in range(3):
        await reader.get(keys)
    await eventually(counted)
    await writer.delete(keys)


async def test_a_get_goes_on_if_its_delivery_comes_together_with_the_loss_of_its_store(shared, sent):
    writer, reader = await shared.streams(*shared.hosts[1:3], keep=True)
    (connection,) = (await listening(reader, keys := await fill(writer, 1)))._connections.values()

    async def get():
        channel, loop = reader.target._channel._channel, asyncio.get_running_loop()
        reading = loop.create_task(reader.target.get(keys))
        while not channel.inbox._is_waiting:
            await asyncio.sleep(0)
        assert select.select([connection.socket], [], [], 60)[0]  # as if the loop were busy
        channel.link.socket.shutdown(socket.SHUT_RDWR)
        channel.inbox._read(connection, None)
        channel._read()
        return await reading

    assert checked(await shared.run(shared.hosts[2], get())) == keys
    await writer.delete(keys)


async def test_a_damaged_delivery_is_asked_for_again_with_a_warning(shared, sent, monkeypatch, caplog):
    writer, reader = await shared.streams(*shared.hosts[1:3], keep=True)
    (connection,) = (await listening(reader, keys := await fill(writer, 1)))._connections.values()
    monkeypatch.setattr(connection.records._inward, "open", lambda *_: False)
    assert checked(await reader.get(keys)) == keys and "bytes were damaged on the network" in caplog.text
    await writer.delete(keys)
