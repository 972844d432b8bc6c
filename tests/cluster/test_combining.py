"""A store sends its clients' commits together, and each still has its own outcome."""

import asyncio
import signal
from pathlib import Path

import pytest
import torch

import streamq
from streamq.engine.store.combiner import Combiner
from streamq.protocol import cluster as m
from streamq.protocol import messages as p
from tests.cluster.rig import KiB, checked
from tests.support import eventually, payload

LONG_S = 3600


@pytest.fixture
async def combiner(monkeypatch):
    """Its `writes` has the peers of each message. Its commits may wait for longer than a test lasts."""

    def write(data):
        writes.append([getattr(message, "peers", None) or message.peer for message in m.from_store().feed(data)])

    monkeypatch.setattr(m, "interval_s", lambda _: LONG_S)
    combiner = Combiner(write, b"")
    combiner.writes = writes = []
    return combiner


async def say(combiner, *peers, quiet_s=16 * LONG_S, stream="s", keys=1):
    for peer in peers:
        combiner.relay(peer, p.Commit(1, stream, 0, 64, b"", ["k"] * keys, None, None, True), quiet_s)
    for _ in range(3):
        await asyncio.sleep(0)


async def test_commits_wait_only_in_company_and_any_other_message_takes_them_along(combiner):
    await say(combiner, 1)
    await say(combiner, 1)
    assert combiner.writes == [[[1]], [[1]]]
    await say(combiner, 2)
    await say(combiner, 3, stream="other")
    await say(combiner, 4)
    assert len(combiner.writes) == 2
    combiner.send(m.Left(2))
    await say(combiner)
    assert combiner.writes[2:] == [[[2, 4], [3], 2]]
    await say(combiner, 1)
    await say(combiner, 2, stream="other")
    await say(combiner, 2)  # which must not pass that client's earlier one
    assert combiner.writes[3:] == [[[1], [2], [2]]]


async def test_a_busy_client_does_not_wait_and_no_wait_is_endless_or_unbounded(combiner):
    await say(combiner, 1)
    await say(combiner, 2)
    await say(combiner, 3, quiet_s=0.005)
    assert combiner.writes == [[[1]], [[2, 3]]]
    await say(combiner, 4, 5, keys=1000)
    assert combiner.writes[2:] == [[[4], [5]]]
    await say(combiner, 6)
    await say(combiner, 7, quiet_s=0.16)
    await eventually(lambda: combiner.writes[3:] == [[[6, 7]]])


async def test_acknowledgements_wait_in_company_and_releases_for_the_next_request(combiner, monkeypatch):
    async def relay(peer, request):
        combiner.relay(peer, request, 16 * LONG_S)
        await say(combiner)

    monkeypatch.setattr("streamq.engine.store.combiner._READER_WAIT_S_MAX", LONG_S)
    for peer in (1, 2, 3):
        await relay(peer, p.Settle(1, 1, "ack"))
    await relay(4, p.Release(1))
    assert combiner.writes == [[1]]
    await relay(5, p.Want(True))
    assert combiner.writes[1:] == [[2, 3, 4, 5]]
    monkeypatch.undo()
    await relay(4, p.Release(2))
    await eventually(lambda: combiner.writes[2:] == [[4]])


async def test_pings_go_together_and_are_answered_by_the_catalog(shared):
    written = []
    combiner = Combiner(lambda data: written.append(list(m.from_store().feed(data))), b"")
    combiner.ping(1, 7)
    combiner.ping(2, 8)
    await eventually(lambda: written == [[m.Pings([(1, 7), (2, 8)])]])
    channel, catalog = (await shared.connect(shared.hosts[1]))._channel, shared.nodes[0].process
    catalog.send_signal(signal.SIGSTOP)
    try:
        await eventually(lambda: Path(f"/proc/{catalog.pid}/stat").read_text().split()[2] == "T")
        pinging = asyncio.ensure_future(shared.run(shared.hosts[1], channel.call(p.Ping(0))))
        assert not (await asyncio.wait([pinging], timeout=0.1))[0]
    finally:
        catalog.send_signal(signal.SIGCONT)
    await pinging


async def test_one_bad_commit_fails_alone_and_the_others_are_read_and_freed(shared):
    host, store = shared.hosts[1], shared.nodes[1].process
    reader, *writers = await shared.streams(shared.hosts[2], *[host] * 8, tasks=["default"])
    for index, writer in enumerate(writers):  # which gives each a slab, so that its next put is one message
        await writer.put(f"a{index}", {"x": payload(f"a{index}", KiB)})
    keys = [f"b{index}" for index in range(6)] + ["a0"]
    values = [*(payload(key, 2 * KiB) for key in keys), torch.zeros(3, dtype=torch.float64)]

    async def put_all():
        store.send_signal(signal.SIGSTOP)
        puts = zip(writers, [*keys, "bad"], values, strict=True)
        puts = [asyncio.ensure_future(writer.target.put(key, {"x": value})) for writer, key, value in puts]
        for _ in range(5):
            await asyncio.sleep(0)
        store.send_signal(signal.SIGCONT)
        return await asyncio.gather(*puts, return_exceptions=True)

    *good, bad = await shared.run(host, put_all())
    assert good == [None] * 7 and isinstance(bad, streamq.SchemaError)
    batch = await reader.get(keys)
    assert checked(batch) == keys and {len(row) for row in batch["x"]} == {len(values[0])}
    await reader.delete([*keys, *(f"a{index}" for index in range(8))])
    await shared.until_empty()
