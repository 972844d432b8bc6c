"""What a real engine reports, through `stats` and through Prometheus; and the dashboard that reads it."""

import asyncio
import json
import re
import socket
import sys

import psutil
import pytest

import streamq
from streamq.metrics.collector import OTHER, SCOPES, SERIES_MAX
from streamq.metrics.endpoint import serving
from tests.operating.helpers import HOSTILE, scrape, value
from tests.support import ROOT, drain, eventually, fill, task_stats, until_equal

LABELS = {f"streamq_{metric.name}": {*labels} for labels, metrics in SCOPES.values() for metric in metrics}
LABELS["streamq_up"] = set()


async def scraped(sq):
    return await asyncio.to_thread(scrape, (await sq.stats())["engine"]["metrics"])


async def test_a_cluster_exports_every_metric_from_loopback(start, tmp_path):
    head = await start(listen="tcp://127.0.0.1:0", token="t", node_name="head", metrics=0, data_dir=tmp_path)
    store = await start(join=head.address, token="t", node_name="store", memory="1MiB")
    engine = (await head.stats())["engine"]
    port = int(re.fullmatch(r"http://127\.0\.0\.1:(\d+)/metrics", engine["metrics"])[1])
    sockets = psutil.Process(engine["pid"]).net_connections("tcp")
    assert {one.laddr.ip for one in sockets if one.status == "LISTEN" and one.laddr.port == port} == {"127.0.0.1"}

    stream = await store.stream("s", tasks=["default"])
    await fill(stream, 8, 1024)
    await stream.get(["k0"])
    await stream.mark_failed("failed", "a test")
    await stream.put("lacking", {"y": 1})
    async with (await head.stream("s")).consume(["x"], batch_size=8, timeout=30) as batches:
        await (await anext(batches)).ack()
        waiting = asyncio.ensure_future(anext(batches))
        await eventually(lambda: task_stats(head, stream, "waiting_consumers"))
        waiting.cancel()
        await asyncio.wait([waiting])

    async def reads():
        return {name: path["reads"] for name, path in (await head.stats())["activity"]["paths"].items()}

    await until_equal(reads, {"shm": 1, "tcp": 1})
    metrics = await scraped(head)
    assert {name: {*samples[0].labels} for name, samples in metrics.items()} == LABELS
    task = {"stream": "s", "task": "default"}
    assert value(metrics, "task_acked_samples_total", **task) == 8
    assert value(metrics, "task_lacking_samples", **task, field="x") == 1
    assert value(metrics, "task_dropped_samples_total", **task, reason="failed") == 1
    assert value(metrics, "memory_budget_bytes", node="store") == 1 << 20
    assert 8192 <= value(metrics, "path_bytes_total", path="tcp") < 9000
    waited_s = value(metrics, "task_sample_wait_seconds_total", **task)
    assert 0 < waited_s < value(metrics, "task_consumer_seconds_total", **task)


async def test_a_full_engine_says_who_holds_the_room_and_counts_the_wait(start):
    sq = await start(memory="1MiB")
    assert (await sq.stats())["engine"]["metrics"] is None
    stream = await sq.stream("s", tasks=["default"])
    filling = asyncio.ensure_future(fill(stream, 8, 1 << 18))

    async def first():
        return [one for one in (await sq.stats())["bottlenecks"][:1] if one["kind"] == "room"]

    (found,) = await eventually(first)
    assert "memory=1.0 MiB is in use, and there is no spill_dir; task 'default' of stream 's' holds 3" in found["text"]
    draining = asyncio.ensure_future(drain(stream, batch_size=1))
    await filling
    await stream.finish()
    assert len(await draining) == 8
    before, after = [(await sq.stats())["activity"]["nodes"]["local"]["room_wait_s"] for _ in range(2)]
    assert 0 < before == after


async def test_names_stay_text_and_series_are_bounded(start):
    sq = await start(metrics="127.0.0.1:0")
    for name in [*HOSTILE, OTHER, *map(str, range(SERIES_MAX + 20))]:
        await (await sq.stream(name, tasks=[name])).put("k", {})
    metrics = await scraped(sq)
    assert all(value(metrics, "task_held_samples", stream=name, task=name) == 1 for name in HOSTILE)
    assert max(map(len, metrics.values())) <= SERIES_MAX + 1
    assert value(metrics, "samples", stream=OTHER) == 26


async def test_a_port_that_is_taken_fails_the_start(no_leaks):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(streamq.UsageError, match="already in use"):
        async with streamq.start(metrics=taken.getsockname()[1]):
            pass


def test_a_scrape_with_no_engine_says_so(no_leaks):
    def stats():
        raise streamq.EngineUnavailable("gone")

    with serving("127.0.0.1", 0, stats) as address:
        metrics = scrape(f"http://{address}/metrics")
    assert list(metrics) == ["streamq_up"] and value(metrics, "up") == 0


def test_a_silent_scraper_is_dropped_quietly(no_leaks, monkeypatch, capfd):
    monkeypatch.setattr("streamq.metrics.endpoint.SILENCE_S_MAX", 0.05)
    with serving("127.0.0.1", 0, dict) as address, socket.create_connection(address.split(":"), 20) as silent:
        assert silent.recv(1) == b""
    assert capfd.readouterr().err == ""


def test_without_the_package_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "prometheus_client", None)
    with pytest.raises(streamq.UsageError, match=r"streamq\[metrics\]"), serving("127.0.0.1", 0, dict):
        pass


def test_the_dashboard_asks_only_for_what_is_exported():
    """`LABELS` is what the first test saw a real engine export."""
    dashboard = json.loads((ROOT / "docs/grafana.json").read_text())
    targets = [target for panel in dashboard["panels"] for target in panel["targets"]]
    assert len(targets) > 20
    for target in targets:
        selectors = re.findall(r"(rate\(|increase\()?(\w+)\{(.*?)\}", target["expr"])
        assert selectors and len(selectors) == target["expr"].count("streamq_")
        for function, name, matchers in selectors:
            used = {*re.findall(r"(\w+)=~", matchers), *re.findall(r"\{\{(\w+)\}\}", target["legendFormat"])}
            assert used <= LABELS[name] | {"instance"}, target
            assert name.endswith("_total") or not function, target
    for variable in dashboard["templating"]["list"][1:]:
        name, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]).groups()
        assert label in LABELS[name] | {"instance"}


def test_the_manual_lists_every_metric():
    manual = (ROOT / "docs/operating.md").read_text()
    assert [name for name in LABELS if f"`{name.removeprefix('streamq_')}`" not in manual] == []
