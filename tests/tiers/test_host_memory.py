"""The budget follows the host's memory. The kernel's figures are read from files that the tests write."""

import asyncio
import os
import resource

import pytest

import streamq
from streamq.config.options import EngineOptions
from streamq.engine.engine import running_engine
from streamq.engine.node.tiers.copies import NOWHERE, Copy
from streamq.sizes import GiB, KiB, MiB
from streamq.tiers import dram, host_memory
from tests.support import eventually, fill


@pytest.fixture
def host(tmp_path, monkeypatch):
    """`host(total, available)` sets what /proc/meminfo says."""
    for name, path in (("_MEMINFO", "meminfo"), ("_CGROUPS", "."), ("_OWN_CGROUPS", "own")):
        monkeypatch.setattr(host_memory, name, tmp_path / path)
    monkeypatch.setattr(dram, "_LOOK_EVERY_S", 0)
    return lambda total, available: (tmp_path / "meminfo").write_text(
        f"MemTotal: {total // KiB} kB\nMemAvailable: {available // KiB} kB\n"
    )


def claimed_bytes(arena):
    return os.fstat(arena.fd).st_blocks * 512


@pytest.mark.parametrize(
    ("own", "folder", "limit", "usage", "prefix"),
    [
        ("0::/job/step", "job", "memory.max", "memory.current", ""),
        ("4:memory:/job/step", "memory/job", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
    ],
)
def test_a_limit_below_the_root_group_counts_and_cached_files_do_not(tmp_path, host, own, folder, limit, usage, prefix):
    host(8 * GiB, 8 * GiB)
    (group := tmp_path / folder).mkdir(parents=True)
    (group / limit).write_text(f"{400 * MiB}\n")
    (tmp_path / "memory.max").write_text("max\n")
    (tmp_path / "own").write_text(f"3:cpu:/other\n{own}\n")
    assert host_memory.default_budget_bytes() == 375 * MiB
    (group / usage).write_text(f"{300 * MiB}\n")
    (group / "memory.stat").write_text(f"{prefix}active_file {20 * MiB}\n{prefix}inactive_file {30 * MiB}\n")
    assert host_memory.HostMemory().spare_bytes() == (400 - 300 + 50 - 25) * MiB


def test_the_default_of_a_large_node_has_no_cap_and_costs_only_what_is_used(host):
    host(4096 * GiB, 4000 * GiB)
    arena = dram.Arena(EngineOptions.parse().memory_bytes)
    arena.follow_host(0)
    assert (arena.space.budget_bytes, arena.span_bytes, claimed_bytes(arena)) == (3744 * GiB, 7680 * GiB, 0)
    for _ in range(50):
        for start in [arena.allocate(4 * MiB) for _ in range(8)]:
            arena.space.free(start, 4 * MiB)
    assert claimed_bytes(arena) == 32 * MiB
    os.close(arena.fd)


def test_idle_pages_go_back_when_the_host_runs_short_and_samples_stay(host):
    host(128 * MiB, 128 * MiB)
    arena = dram.Arena(host_memory.default_budget_bytes())
    kept, idle = arena.allocate(16 * MiB), arena.allocate(48 * MiB)
    arena.memory[kept : kept + 16 * MiB] = b"x" * (16 * MiB)
    arena.space.free(idle, 48 * MiB)
    host(128 * MiB, 0)
    arena.follow_host(0)
    assert arena.space.budget_bytes == arena.space.resident_bytes == 56 * MiB
    assert claimed_bytes(arena) < 64 * MiB and arena.allocate(48 * MiB) is None
    assert arena.memory[kept : kept + 16 * MiB] == b"x" * (16 * MiB)
    host(128 * MiB, 128 * MiB)
    arena.follow_host(1)
    assert arena.space.budget_bytes == 120 * MiB and arena.allocate(48 * MiB) is not None
    os.close(arena.fd)


async def test_a_write_waits_for_memory_that_other_processes_hold(host):
    host(128 * MiB, 24 * MiB)
    async with running_engine(EngineOptions.parse()) as engine:
        engine.tick()
        writing = asyncio.ensure_future(engine.node.tiers.admission.acquire(32 * MiB))
        await eventually(lambda: engine.node.tiers.admission.waiting)
        assert "memory=16.0 MiB (all that the node's other processes leave)" in engine.node.tiers.admission.explain()
        host(128 * MiB, 100 * MiB)
        engine.tick()
        await writing


async def test_spilling_starts_from_what_other_processes_leave(host, tmp_path):
    host(128 * MiB, 128 * MiB)
    async with running_engine(EngineOptions.parse(spill_dir=tmp_path / "spill")) as engine:
        units = [Copy(id, 1, MiB, engine.node.inventory.allocate(MiB)) for id in range(1, 33)]
        for unit in units:
            engine.node.inventory.keep(unit)
        host(128 * MiB, 8 * MiB)
        engine.tick()
        await eventually(lambda: sum(unit.offset == NOWHERE for unit in units) == 16)


async def test_an_engine_with_the_default_budget_claims_only_what_it_holds():
    async with streamq.start() as sq:
        await fill(await sq.stream("s"), 4, MiB)
        assert (await sq.stats())["memory"]["resident_bytes"] <= 32 * MiB


def test_the_budget_stays_while_the_engine_has_no_descriptor_to_spare(host):
    host(128 * MiB, 24 * MiB)
    arena = dram.Arena(host_memory.default_budget_bytes())
    arena.follow_host(0)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        arena.follow_host(1)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        os.close(arena.fd)
    assert arena.space.budget_bytes == 16 * MiB
