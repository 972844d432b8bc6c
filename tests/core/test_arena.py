"""The pages behind the arena, as the kernel counts them."""

import errno
import mmap
import os
import random
import re
from pathlib import Path

import pytest

from streamq import CapacityError
from streamq.sizes import KiB, MiB
from streamq.tiers import dram, host_memory, pages
from tests.support import fill, python


@pytest.fixture
def arena():
    arena = dram.Arena(32 * MiB)
    yield arena
    os.close(arena.fd)


def claimed_bytes(arena):
    return os.fstat(arena.fd).st_blocks * 512


def huge_mapped_bytes():
    counters = re.findall(r"(?:ShmemPmdMapped|_Hugetlb):\s+(\d+)", Path("/proc/self/smaps_rollup").read_text())
    return sum(map(int, counters)) * KiB


def kernel_gives_huge_pages():
    with open(pages.memory_file("probe"), "rb") as file:
        pages.size_arena(file.fileno(), pages.HUGE_PAGE_BYTES)
        memory = pages.map_arena(file.fileno(), pages.HUGE_PAGE_BYTES)
    assert pages.address_of(memory) % pages.HUGE_PAGE_BYTES == 0
    memory[0] = 1
    try:
        pages.advise(memory, pages.MADV_COLLAPSE)
    except OSError:
        return host_memory.free_huge_bytes() >= 64 * MiB
    return True


async def test_clients_map_huge_pages_where_the_host_has_them(start):
    if not kernel_gives_huge_pages():
        pytest.skip("the kernel gives no huge pages")
    sq = await start("64MiB")
    await fill(await sq.stream("s"), 16, MiB)
    assert (await sq.stats())["memory"]["huge_pages"]
    assert huge_mapped_bytes() >= 2 * MiB


def test_a_kernel_that_refuses_huge_pages_is_asked_once(arena, monkeypatch):
    asked = []

    def refuse(memory, advice):
        asked.append(advice)
        raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(dram, "advise", refuse)
    monkeypatch.setattr(dram, "_COLLAPSE_PAUSE_S", 3600)
    assert None not in [arena.allocate(8 * MiB), arena.allocate(8 * MiB)]
    assert (asked, arena.huge_pages, claimed_bytes(arena)) == ([pages.MADV_COLLAPSE], False, 16 * MiB)


def test_pages_stay_within_the_budget_and_keep_their_bytes_as_huge_ones_are_split(arena):
    rng, live = random.Random(0), {}
    for step in range(300):
        nbytes = rng.choice([1, 50, 3000, 50_000, 200_000]) * 64
        while (start := arena.allocate(nbytes)) is None:
            old, (size, mark) = live.popitem() if step % 2 else (key := rng.choice(list(live)), live.pop(key))
            assert arena.memory[old] == arena.memory[old + size - 1] == mark
            arena.space.free(old, size)
        arena.memory[start] = arena.memory[start + nbytes - 1] = mark = 1 + step % 255
        live[start] = nbytes, mark
        # The kernel keeps a huge page whole if it is busy at the moment when a part is released.
        assert arena.space.resident_bytes <= claimed_bytes(arena) <= 32 * MiB + 2 * pages.HUGE_PAGE_BYTES


def test_a_host_that_runs_out_gives_an_error_and_gets_its_pages_back(arena, monkeypatch):
    fallocate = os.posix_fallocate

    def only_single_pages(fd, start, nbytes):
        if nbytes > mmap.PAGESIZE:
            raise OSError(errno.ENOMEM, "Cannot allocate memory")
        fallocate(fd, start, nbytes)

    monkeypatch.setattr(os, "posix_fallocate", only_single_pages)
    with pytest.raises(CapacityError, match="lower memory="):
        arena.allocate(8 * MiB)
    assert claimed_bytes(arena) == arena.space.resident_bytes == 0


def test_a_core_dump_leaves_the_arena_out(arena):
    flags = re.findall(r"memfd:streamq.*?VmFlags:([^\n]*)", Path("/proc/self/smaps").read_text(), re.DOTALL)
    assert flags and all("dd" in each.split() for each in flags)


_LIMITED = """
import resource, streamq, streamq.sync
resource.setrlimit(resource.{}, (12 << 30, 12 << 30))
try:
    streamq.sync.start(memory="2GiB").__enter__()
except streamq.CapacityError as error:
    print(error)
"""


@pytest.mark.parametrize(("limit", "flag"), [("RLIMIT_AS", "-v"), ("RLIMIT_FSIZE", "-f")])
def test_a_limit_that_the_span_exceeds_is_named(limit, flag):
    run = python("-c", _LIMITED.format(limit))
    assert f"raise `ulimit {flag}`" in run.stdout and not run.stderr
