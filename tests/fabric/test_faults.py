"""Whatever befalls a transfer, the reader gets the right bytes or an error, and nothing lands afterwards."""

import asyncio
import os
import signal

import pytest

import streamq
from streamq.paths.tcp import TcpPath
from tests import standin, support
from tests.cluster.rig import BULK_PORT, TOKEN, checked, consume_all
from tests.fabric.helpers import ON, KiB, MiB, give_cards_addresses, once, put, route, slot
from tests.support.hosts import network


async def test_a_read_from_a_frozen_peer_is_fenced_before_tcp_takes_over(cluster, watch, monkeypatch):
    monkeypatch.setenv("MC_TRANSFER_TIMEOUT", "5")  # the least that Mooncake takes
    (node,) = await cluster.start(stores=0, node_timeout=120, **ON)
    (writer,) = await cluster.streams(cluster.hosts[0], name="s", keep=True)
    (reader,) = await cluster.streams(cluster.hosts[1], name="s", connect=ON)
    keys, buffer = await put(writer, 4, 256 * KiB), slot(2 * MiB)
    assert route(await reader.get(keys, into=buffer))[0] == "fabric"
    (witness,) = await cluster.streams(cluster.hosts[1], name="s", connect=ON)
    move, late, loop = TcpPath.move, [], asyncio.get_running_loop()

    async def read_again():
        return route(await witness.get(keys))[0]

    def take_over(path, copies, target):
        monkeypatch.setattr(TcpPath, "move", move)
        buffer.zero_()
        os.kill(node.process.pid, signal.SIGCONT)
        # The peer serves a later read of the same bytes, so one that was not fenced has had its turn.
        assert asyncio.run_coroutine_threadsafe(read_again(), loop).result() == "fabric"
        late.append(int(buffer.count_nonzero()))
        return move(path, copies, target)

    monkeypatch.setattr(TcpPath, "move", take_over)
    watch.before_read = once(lambda: support.freeze(node.process.pid))
    batch = await reader.get(keys, into=buffer)
    assert checked(batch) == keys and late == [0]
    assert route(batch)[0] == "tcp" and "fabric failed: a read from" in route(batch)[1]


async def test_a_peer_killed_in_a_read_loses_only_what_has_no_replica(cluster, watch):
    _, store = await cluster.start(stores=1, rejoin_timeout=0, **ON)
    safe, unsafe = [(await cluster.streams(store.host, name=f"s{n}", replicas=n))[0] for n in (2, 1)]
    client = await cluster.connect(cluster.hosts[2], **ON)
    (other,) = await cluster.streams(cluster.hosts[0], name="s1")
    kept, lost, spared = await put(safe, 4, MiB), await put(unsafe, 4, MiB), await put(other, 4, MiB, "other")
    await safe.finish()
    await unsafe.finish()
    peer = await cluster.counter("nodes", store.name, "fabric", "peer")
    watch.before_read = lambda asked: asked == peer and store.kill()
    assert await consume_all(await client.stream("s1")) == (spared, lost)
    assert store.killed
    assert await consume_all(await client.stream("s2")) == (kept, [])


async def test_bytes_that_were_read_after_the_holder_let_them_go_are_not_delivered(cluster, watch):
    (node,) = await cluster.start(stores=0, **ON)
    (writer,) = await cluster.streams(cluster.hosts[0], name="s", keep=True)
    (reader,) = await cluster.streams(far := cluster.hosts[1], name="s", connect=ON)
    keys, buffer = await put(writer, 4, 256 * KiB), slot(2 * MiB)

    def spoil():
        """The connection that holds the units is reset, and the bytes are as if their space had been reused."""
        buffer.zero_()
        port = far.tool("ss", "-Htn", f"dport = :{BULK_PORT}").split()[3].rpartition(":")[2]
        far.filter(("output", f"tcp sport {port} reject with tcp reset"))

    watch.after_read = once(spoil)
    batch = await reader.get(keys, into=buffer)
    assert checked(batch) == keys and route(batch)[0] == "fabric"
    assert len(watch.calls) == 2 and node.process.poll() is None


@pytest.mark.parametrize("runtime", ["npu"], indirect=True)
async def test_hbm_that_the_fabric_cannot_reach_is_demoted_and_comes_by_tcp(card, cluster, watch):
    (node,) = await cluster.start(stores=0, **ON)
    (producer,) = await cluster.streams(node.host, name="s", connect={**ON, "hbm": "8MiB"})
    (reader,) = await cluster.streams(far := cluster.hosts[1], name="s", connect=ON)
    keys = await put(producer, 4, 256 * KiB, device=card)
    await producer.finish()
    far.filter(("output", "tcp dport 15000-17000 reject with tcp reset"))
    async with reader.consume(["x"], batch_size=4, device=card) as batches:
        async for batch in batches:
            assert checked(batch) == keys
            assert route(batch)[0] == "tcp" and "fabric failed" in route(batch)[1]
    await cluster.until("nodes", node.name, "hbm", "used_bytes", equals=0)
    assert await cluster.counter("nodes", node.name, "hbm", "demoted_bytes") == MiB
    await cluster.until_empty()


def test_a_forked_child_exits_and_leaves_its_parents_transfer_engine_working(mooncake):
    program = """
import mmap, os, sys
from streamq.net.fabric import Spec, Transport
from streamq.tiers.pages import address_of

memory, transport = memoryview(mmap.mmap(-1, 8)), Transport(Spec("tcp"), "127.0.0.1", 30)
memory[:4], at = b"abcd", address_of(memory)
transport.register(at, 8)
if not (child := os.fork()):
    transport.close()
    sys.exit()
assert os.waitpid(child, 0)[1] == 0
transport.read(transport.peer, [(at + 4, at, 4)])
print(bytes(memory).decode(), flush=True)
os._exit(0)
"""
    with network(1) as (host,), host.entered():
        assert support.python("-c", program).stdout == "abcdabcd\n"


def _produce(pipe, host, address):
    host.enter()
    standin.install("cuda")
    give_cards_addresses(pytest.MonkeyPatch())

    async def produce():
        async with streamq.connect(address, token=TOKEN, hbm="8MiB", **ON) as sq:
            keys = await put(stream := await sq.stream("s"), 4, 256 * KiB, device="cuda:0")
            await stream.finish()
            pipe.send(keys)
            await asyncio.Event().wait()

    asyncio.run(produce())


async def test_a_producer_killed_in_a_read_of_its_hbm_gives_an_error_and_frees_its_units(cluster, watch, spawn):
    (node,) = await cluster.start(stores=0, **ON)
    keys = await (child := spawn(_produce, node.host, cluster.address)).recv()
    (reader,) = await cluster.streams(cluster.hosts[1], name="s", connect=ON)
    batch = await reader.get(keys)
    assert checked(batch) == keys and "from a producer's HBM" in route(batch)[1]
    watch.before_read = once(child.kill)
    assert await consume_all(reader) == ([], keys)
    await cluster.until_empty()
