"""Checkpoints: consistent while the engine works, replaced atomically, and restored under any budget."""

import asyncio
import json
import shutil
import struct

import pytest

import streamq
from tests.support import drain, fill, payload, python, task_stats, until_equal, used_bytes
from tests.tiers.helpers import KiB, MiB, bytes_in, check_rows, flip_byte, put_rows, segments, small_disk

JOURNAL = "streamq.journal"


async def test_samples_tags_and_progress_come_back_and_leases_are_delivered_again(start, tmp_path):
    stream = await (sq := await start()).stream("s", tasks=["train", "log"])
    keys = await fill(stream, 12)
    await stream.put("k11", {"note": {"a": [1, None]}}, tags={"uid": "p7"}, version=3)
    await stream.finish()
    async with stream.consume(["x"], task="train", batch_size=4, ack="manual") as batches:
        await (await anext(batches)).ack()
        await anext(batches)
        await sq.checkpoint(tmp_path)
        with pytest.raises(streamq.UsageError, match="open consumers"):
            await sq.restore(tmp_path)
    await (sq := await start()).restore(tmp_path)
    stream = await sq.stream("s")
    last = await stream.get(["k11"])
    assert (last["note"], last.tags, last.versions) == ([{"a": [1, None]}], [{"uid": "p7"}], [3])
    assert await task_stats(sq, stream, "acked", "train") == 4
    assert await drain(stream, task="train") == keys[4:]
    assert await drain(stream, task="log") == keys
    await until_equal(lambda: used_bytes(sq), 0)


async def test_spilled_data_is_restored_under_another_budget(start, tmp_path):
    saved = tmp_path / "saved"
    sq = await start("2MiB", spill_dir=tmp_path)
    keys = await fill(await sq.stream("s"), 100, 64 * KiB)
    await sq.checkpoint(saved)
    cramped = await start("1MiB")
    with pytest.raises(streamq.CapacityError, match="does not fit"):
        await cramped.restore(saved)
    assert await used_bytes(cramped) == 0 and not (await cramped.stats())["streams"]
    engines = [await start("16MiB"), await start("256KiB", spill_dir=tmp_path, spill_limit="8MiB")]
    for sq in engines:
        await sq.restore(saved)
    shutil.rmtree(saved)
    for sq in engines:
        await (stream := await sq.stream("s")).finish()
        assert await drain(stream) == keys


async def test_a_checkpoint_during_puts_and_deletes_is_one_moment(start, tmp_path):
    sq, other = await start("1MiB", spill_dir=tmp_path), await start()
    stream, rows = await sq.stream("s", keep=True), 60
    await fill(stream, rows, 32 * KiB)
    stopping = False

    async def slide():
        first = 0
        while not stopping:
            await put_rows(stream, [f"k{first + rows}"], 32 * KiB)
            await stream.delete([f"k{first}"])
            first += 1

    sliding = asyncio.create_task(slide())
    for _ in range(6):
        await sq.checkpoint(tmp_path / "saved")
        await other.restore(tmp_path / "saved")
        assert (await other.stats())["streams"]["s"]["bytes_put"] >= rows * 32 * KiB
        await (copy := await other.stream("s")).finish()
        numbers = [int(key[1:]) for key in await drain(copy)]
        assert len(numbers) in (rows, rows + 1) and numbers == list(range(numbers[0], numbers[-1] + 1))
        assert bytes_in(tmp_path / "saved") < 1.3 * rows * 32 * KiB
    stopping = True
    await sliding
    assert numbers[0] > 0


async def test_an_unwritable_path_or_a_failing_rename_leaves_the_engine_serving(sq, tmp_path):
    keys = await fill(stream := await sq.stream("s"), 4)
    (tmp_path / "file").touch()
    (tmp_path / "saved" / JOURNAL).mkdir(parents=True)  # nothing can be renamed over a directory
    for path in (tmp_path / "file", tmp_path / "file" / "below", tmp_path / "saved"):
        with pytest.raises(streamq.StorageError, match="cannot write a checkpoint"):
            await sq.checkpoint(path)
    assert [path.name for path in (tmp_path / "saved").iterdir()] == [JOURNAL]
    await stream.finish()
    assert await drain(stream) == keys
    await until_equal(lambda: used_bytes(sq), 0)


async def test_a_checkpoint_that_fills_the_disk_leaves_the_older_one(sq, tmp_path):
    with small_disk(tmp_path, 2 * MiB) as disk:
        keys = await fill(stream := await sq.stream("s"), 8, 64 * KiB)
        await sq.checkpoint(disk)
        files = sorted(disk.iterdir())
        await fill(stream, 24, MiB, "more")
        with pytest.raises(streamq.StorageError, match="No space left"):
            await sq.checkpoint(disk)
        assert sorted(disk.iterdir()) == files
        await sq.restore(disk)
    await stream.finish()
    assert await drain(stream) == keys
    await until_equal(lambda: used_bytes(sq), 0)


@pytest.mark.parametrize("older", [True, False])
async def test_what_a_crashed_checkpoint_left_does_not_keep_the_next_from_fitting(sq, tmp_path, older):
    with small_disk(tmp_path, 2 * MiB) as disk:
        keys = await fill(stream := await sq.stream("s"), 8, 64 * KiB)
        if older:
            await sq.checkpoint(disk)
        leftover = disk / f"units-{7:016x}.seg"
        (disk / f"{JOURNAL}.new").touch()
        with pytest.raises(OSError, match="No space"):
            leftover.write_bytes(bytes(3 * MiB))
        more = await fill(stream, 32, 64 * KiB, "more")
        with pytest.raises(streamq.StorageError, match="No space left"):
            await sq.checkpoint(disk)
        if older:
            await sq.restore(disk)  # the sweep spared it
        await stream.delete(more)
        (disk / f"{JOURNAL}.new").touch()
        with pytest.raises(OSError, match="No space"):
            leftover.write_bytes(bytes(3 * MiB))
        await sq.checkpoint(disk)
        assert not leftover.exists()
        await sq.restore(disk)
    await check_rows(stream, keys)


def _newer(path):
    data = (path / JOURNAL).read_bytes()
    (path / JOURNAL).write_bytes(data[:8] + struct.pack("<I", 99) + data[12:])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: flip_byte(segments(path)[0], 1000), "damaged"),
        (lambda path: segments(path)[0].unlink(), "damaged"),
        (lambda path: flip_byte(path / JOURNAL, 50), "damaged"),
        (lambda path: (path / JOURNAL).write_bytes((path / JOURNAL).read_bytes()[:-1]), "cut short"),
        (lambda path: (path / JOURNAL).unlink(), "not a checkpoint"),
        (_newer, "format version 99"),
    ],
)
async def test_a_damaged_or_newer_checkpoint_is_refused_and_changes_nothing(sq, tmp_path, damage, message):
    keys = await fill(stream := await sq.stream("s"), 8, 4 * KiB)
    await sq.checkpoint(tmp_path)
    keys += await fill(stream, 2, prefix="later")
    before = await used_bytes(sq)
    damage(tmp_path)
    with pytest.raises(streamq.StorageError, match=message):
        await sq.restore(tmp_path)
    assert await used_bytes(sq) == before
    await check_rows(stream, keys)


async def test_inspect_describes_and_verifies(start, tmp_path):
    def inspect(path, *options):
        return python("-m", "streamq", "inspect", path, *options)

    sq = await start(data_dir=tmp_path / "data")
    await fill(stream := await sq.stream("s", tasks=["train"], durable=True), 3, 4 * KiB)
    await stream.put("k0", {"y": 1})
    await sq.checkpoint(saved := tmp_path / "saved")
    report = json.loads(inspect(tmp_path / "data", "--json").stdout)
    assert report["intact"] and report["in_use"] and report["streams"]["s"]["samples"] == 3
    result = inspect(saved)
    assert result.returncode == 0 and "task 'train': 3 to go" in result.stdout and "matches" in result.stdout
    (segment,) = segments(saved)
    flip_byte(segment, segment.read_bytes().index(payload("k1", 4 * KiB).numpy().tobytes()))
    result = inspect(saved)
    assert result.returncode == 1 and "DAMAGED: 1 samples: 'k1'" in result.stdout
    _newer(saved)
    result = inspect(saved)
    assert result.returncode == 1 and "format version 99" in result.stderr
    with pytest.raises(streamq.StorageError, match="format version 99"):
        await start(data_dir=saved)


async def test_a_cancelled_restore_never_wipes_a_later_put(sq, tmp_path):
    await (stream := await sq.stream("s")).put("old", {"x": 1})
    await sq.checkpoint(tmp_path / "saved")
    restoring = asyncio.ensure_future(sq.restore(tmp_path / "saved", streams=["s"]))
    await asyncio.sleep(0)
    assert sq._channel._pending.waiting
    restoring.cancel()
    await asyncio.wait([restoring])
    await stream.put("new", {"x": 2})
    await sq.checkpoint(tmp_path / "behind")  # it waits for the restore
    assert sorted((await stream.list_tags()).tags) == ["new", "old"]
