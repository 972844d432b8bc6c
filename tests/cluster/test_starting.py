"""Addresses, and the ways to start nodes by hand."""

import asyncio
import signal

import pytest

import streamq
from streamq.address import format_tcp
from tests import support
from tests.cluster.rig import PORT, TOKEN, MiB, checked
from tests.paths.helpers import paths_of
from tests.support import fill


async def exchange(*streams):
    """Each reads what each wrote, small and large."""
    keys = []
    for index, stream in enumerate(streams):
        keys += await fill(stream, 1, prefix=f"small{index}") + await fill(stream, 1, MiB, f"large{index}")
    for stream in streams:
        assert checked(batch := await stream.get(keys)) == keys and "tcp" in paths_of(batch)


@pytest.mark.parametrize("wildcard", [False, True], ids=["one-address", "wildcard"])
async def test_a_cluster_runs_on_ipv6_alone(cluster, wildcard):
    head, a, _, bare = cluster.hosts
    for host in cluster.hosts:
        host.filter(("input", "meta nfproto ipv4 drop"))
    cluster.address = format_tcp(head.ip6, PORT)
    await cluster.start(1, catalog={"listen": f"tcp://[::]:{PORT}"} if wildcard else {})
    await exchange(*await cluster.streams(head, a, bare, keep=True))
    await fill((await cluster.streams(a, replicas=2))[0], 1, MiB)


async def test_the_whole_system_on_the_ipv6_loopback(cluster):
    host = cluster.hosts[0]
    host.filter(("input", "meta nfproto ipv4 drop"))
    catalog = await cluster.embed(host, listen="tcp://[::1]:0")
    assert catalog.address.startswith("tcp://[::1]:")
    clients = [catalog, await cluster.embed(host, join=catalog.address)]
    clients.append(await cluster.connect(host, catalog.address, paths=["tcp"]))
    await exchange(*[await sq.stream("s", keep=True) for sq in clients])


async def test_a_store_that_joins_by_loopback_is_reached_from_other_hosts(cluster):
    head, _, _, bare = cluster.hosts
    await cluster.start(0, catalog={"listen": f"tcp://0.0.0.0:{PORT}"})
    beside = await cluster.embed(head, join=f"tcp://localhost:{PORT}")
    await exchange(await beside.stream("s", keep=True), *await cluster.streams(bare, name="s"))


async def test_serve_joins_a_catalog_that_starts_later_and_leaves_when_told(cluster, tmp_path):
    head, a, _, bare = cluster.hosts
    (tmp_path / "token").write_text(f"{TOKEN}\n")
    options = {"token_file": tmp_path / "token", "listen": f"tcp://[{a.ip6}]:7800", "spill_dir": True}
    store = cluster.launch(a, join=cluster.address, environment={"STREAMQ_TOKEN": "not this one"}, **options)
    await support.eventually(lambda: "cannot join yet" in store.log.read_text(), 60)
    await cluster.start(0)
    await store.ready()
    await exchange(*await cluster.streams(head, a, bare, keep=True))
    assert f"[{a.ip6}]:7800" in bare.tool("ss", "-tnH")
    store.process.send_signal(signal.SIGTERM)
    assert await asyncio.to_thread(store.process.wait) == 0 and not list(store.options["spill_dir"].iterdir())
    store.kill()
    assert await cluster.counter("last_lost") == []


async def test_a_stopped_store_is_not_lost_and_its_hosts_next_client_says_that_it_is_on_tcp(cluster, caplog):
    (head, store), bare = await cluster.start(1, log_level="info"), cluster.hosts[3]
    assert (await cluster.connect(store.host)).node == store.name
    await cluster.disconnect()
    store.process.send_signal(signal.SIGTERM)
    assert await asyncio.to_thread(store.process.wait) == 0
    store.kill()
    await support.eventually(lambda: store.name in head.log.read_text())
    assert "WARNING" not in head.log.read_text() and await cluster.counter("lost_nodes") == 0
    for host, options, warnings in ((bare, {}, 0), (store.host, {"paths": ["tcp"]}, 0), (store.host, {}, 1)):
        assert (await cluster.connect(host, **options)).node is None
        assert caplog.text.count(f"'{store.name}' does not answer, so this client goes over TCP") == warnings


async def test_an_address_that_cannot_work_is_named(cluster):
    head, a, _, _ = cluster.hosts
    for address in ("tcp://head", "tcp://::1:7700", "tcp://head:70000", "tcp://:7700"):
        with pytest.raises(streamq.UsageError, match="is not 'tcp://host:port'"):
            await cluster.connect(a, address)
    with pytest.raises(streamq.EngineUnavailable, match=f"no engine answers at {cluster.address}"):
        await cluster.connect(a)
    head.cut()
    with pytest.raises(streamq.EngineUnavailable, match="no answer within"):
        await cluster.connect(a, engine_timeout=0.5)
    with pytest.raises(streamq.EngineUnavailable, match=f"cannot listen at {cluster.address}"):
        await cluster.embed(a, listen=cluster.address)
