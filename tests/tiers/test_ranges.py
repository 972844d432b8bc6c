"""A range of a spilled value is read, and checked, by block."""

import psutil
import pytest
import torch

import streamq
from streamq.tiers import diskio
from tests.support.ranges import FIELDS, check_ranges, put_ballast, put_long
from tests.tiers.helpers import KiB, MiB, damage_row, settled


async def test_only_the_blocks_of_a_range_are_read_and_they_are_checked(start, tmp_path, monkeypatch):
    sq = await start("6MiB", spill_dir=tmp_path)
    await put_ballast(stream := await sq.stream("s", keep=True))
    async with stream.reserve_many(["c", "d"], {"wide": ((2, 256 * KiB), torch.float32)}) as blanks:
        wide = blanks["wide"].normal_().clone()
    rows = await put_long(stream)
    await settled(sq)
    readers = psutil.Process((await sq.stats())["engine"]["pid"]), psutil.Process()

    def read():
        return sum(process.io_counters().read_chars for process in readers)

    for field in FIELDS:
        await check_ranges(stream, rows, field, slice(3), copy=False)
        before = read()
        await check_ranges(stream, rows, field, slice(9000, 13_096))
        assert 256 * KiB <= read() - before < MiB, field
    before = read()
    assert (await stream.get(["d"], ranges={"wide": slice(-9, None)}))["wide"][0].equal(wide[1, -9:])
    assert 0 < read() - before < 256 * KiB

    with monkeypatch.context() as patch:  # a client that cannot see the files
        patch.setattr(diskio, "read_into", lambda *_: open(tmp_path / "absent"))  # noqa: SIM115
        await check_ranges(stream, rows, "shared", slice(5, 50))

    assert damage_row(tmp_path, rows["plain"][1][20_000:20_010]) and damage_row(tmp_path, wide[0, 100_000:100_100])
    await check_ranges(stream, rows, "plain", slice(10_000))
    for keys, name, lost in (["a", "b"], "plain", "b"), (["c", "d"], "wide", "c"):
        with pytest.raises(streamq.SampleLost) as caught:
            await stream.get(keys, ranges={name: slice(15_000, 150_000)}, fields=[name])
        assert caught.value.keys == [lost]
    assert (await stream.get(["d"], ranges={"wide": slice(9)}))["wide"][0].equal(wide[1, :9])
