"""A full disk and damaged segments never yield wrong bytes."""

import os
import shutil

import pytest

import streamq
from tests.support import drain, eventually, fill, payload, task_stats
from tests.tiers.helpers import KiB, MiB, check_rows, fill_up, flip_byte, segments, settled, small_disk, spill_stats

ROW_BYTES = 16 * KiB
DAMAGE = {
    "corrupt": lambda path: flip_byte(path, 1000),
    "truncated": lambda path: os.truncate(path, path.stat().st_size // 2),
    "deleted": os.unlink,
}


async def damaged_stream(start, directory, how, **options):
    """Returns the client, the stream, its keys, and those whose bytes the damage touched."""
    sq = await start("1MiB", spill_dir=directory)
    stream = await sq.stream("s", **options)
    keys = await fill(stream, 200, ROW_BYTES)
    await settled(sq)
    path = max(segments(directory), key=os.path.getsize)
    before = path.read_bytes()
    DAMAGE[how](path)
    after = path.read_bytes() if path.exists() else b""
    rows = {key: payload(key, ROW_BYTES).numpy().tobytes() for key in keys}
    hit = [key for key, row in rows.items() if row in before and row not in after]
    assert hit
    return sq, stream, keys, hit


@pytest.mark.parametrize("batch_size", [4, 200])
@pytest.mark.parametrize("how", DAMAGE)
async def test_a_consumer_loses_only_the_damaged_samples(start, tmp_path, how, batch_size):
    sq, stream, keys, hit = await damaged_stream(start, tmp_path, how)
    await stream.finish()
    got, lost = [], []
    async with stream.consume(["x"], batch_size=batch_size, timeout=30) as batches:
        while len(got) + len(lost) < len(keys):
            try:
                batch = await anext(batches)
            except streamq.SampleLost as error:
                lost += error.keys
            else:
                assert all(row.equal(payload(k, ROW_BYTES)) for k, row in zip(batch.keys, batch["x"], strict=True))
                got += batch.keys
    assert sorted(lost) == sorted(hit) and got == [key for key in keys if key not in hit]
    assert await task_stats(sq, stream, "dropped") == {"lost": len(hit)}
    assert await spill_stats(sq, "lost_units") == len(hit)


@pytest.mark.parametrize("how", DAMAGE)
async def test_get_names_the_lost_samples_and_a_new_put_mends_them(start, tmp_path, how):
    _, stream, keys, hit = await damaged_stream(start, tmp_path, how, keep=True)
    with pytest.raises(streamq.SampleLost) as caught:
        await stream.get(keys)
    assert set(caught.value.keys) <= set(hit)
    await check_rows(stream, [key for key in keys if key not in hit])
    for key in hit:
        await stream.put(key, {"x": payload(key)})
    await check_rows(stream, keys)


async def test_a_disk_that_fills_gives_backpressure_until_there_is_room(start, tmp_path):
    with small_disk(tmp_path, 4 * MiB) as disk:
        (disk / "ballast").write_bytes(bytes(3 * MiB))
        sq = await start("1MiB", spill_dir=disk, spill_limit="1GiB")
        stream = await sq.stream("s")
        keys, error = await fill_up(stream, 64 * KiB)
        assert isinstance(error, streamq.Timeout) and "No space left" in str(error)
        await check_rows(stream, keys)
        (disk / "ballast").unlink()
        keys += await fill(stream, 24, 64 * KiB, "more")
        await stream.finish()
        assert await drain(stream) == keys


async def test_the_default_limit_leaves_room_for_checkpoints_which_can_be_restored(no_leaks, tmp_path):
    with small_disk(tmp_path, 24 * MiB) as disk:
        async with streamq.start(memory="1MiB", spill_dir=disk) as sq:
            keys, error = await fill_up(await sq.stream("s"), 64 * KiB)
            assert len(keys) * 64 * KiB > 3 * MiB and "leaves room on that disk" in str(error)
            for name in ("first", "first", "second"):
                await sq.checkpoint(disk / name)
            (disk / "model").write_bytes(bytes(MiB))
        async with streamq.start(memory="1MiB", spill_dir=disk) as sq:
            await sq.restore(disk / "second")
            await (stream := await sq.stream("s")).finish()
            assert await drain(stream) == keys


async def test_the_default_limit_follows_what_other_writers_leave(start, tmp_path):
    with small_disk(tmp_path, 32 * MiB) as disk:
        sq = await start("1MiB", spill_dir=disk)
        (disk / "ballast").write_bytes(bytes(22 * MiB))

        async def has_shrunk():
            return await spill_stats(sq, "limit_bytes") < 3 * MiB

        await eventually(has_shrunk)
        keys, _ = await fill_up(stream := await sq.stream("s"), 64 * KiB)
        assert shutil.disk_usage(disk).free > 7 * MiB and not await spill_stats(sq, "error")
        (disk / "ballast").unlink()
        keys += await fill(stream, 64, 64 * KiB, "more")
        await stream.finish()
        assert await drain(stream) == keys


async def test_data_stays_in_dram_when_the_directory_is_gone(start, tmp_path):
    sq = await start("1MiB", spill_dir=tmp_path / "spill")
    shutil.rmtree(tmp_path / "spill")
    stream = await sq.stream("s")
    keys = await fill(stream, 13, 64 * KiB)
    await eventually(lambda: spill_stats(sq, "error"))
    await stream.finish()
    assert await drain(stream) == keys


async def test_an_unusable_directory_is_refused_at_the_start(start, tmp_path):
    (tmp_path / "file").touch()
    for option in ("spill_dir", "data_dir"):
        with pytest.raises(streamq.StorageError, match=option):
            await start(**{option: tmp_path / "file" / "below"})
    with pytest.raises(streamq.UsageError, match="spill_dir"):
        await start(spill_limit="1GiB")
