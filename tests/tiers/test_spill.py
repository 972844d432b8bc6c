"""What does not fit in DRAM goes to disk, comes back intact, and gives its space back."""

import asyncio
import random

import psutil
import pytest
import torch

import streamq
from streamq.config.options import EngineOptions
from streamq.engine.engine import running_engine
from streamq.engine.node.tiers.copies import Copy
from tests import support
from tests.support import drain, eventually, fill, payload, until_equal, used_bytes
from tests.tiers.helpers import KiB, MiB, bytes_in, check_rows, fill_up, put_rows, segments, settled, spill_stats


@pytest.mark.parametrize(("count", "nbytes"), [(1500, 2 * KiB), (100, 100 * KiB), (8, 700 * KiB)])
async def test_a_backlog_comes_back_in_order_and_leaves_nothing(start, tmp_path, count, nbytes):
    sq = await start("1MiB", spill_dir=tmp_path)
    stream = await sq.stream("s")
    keys = await fill(stream, count, nbytes)
    assert bytes_in(tmp_path) >= count * nbytes - MiB
    await stream.finish()
    assert await drain(stream) == keys
    await until_equal(lambda: used_bytes(sq), 0)
    await until_equal(lambda: segments(tmp_path), [])
    await until_equal(lambda: spill_stats(sq, "used_bytes"), 0)


@pytest.mark.parametrize("how", ["pool", "views", "slots"])
async def test_a_batch_may_be_larger_than_the_budget(start, tmp_path, how):
    sq = await start("1MiB", spill_dir=tmp_path)
    stream, keys = await sq.stream("s"), [f"k{i}" for i in range(350)]
    for first in range(0, 350, 7):
        await put_rows(stream, keys[first : first + 7], 16 * KiB)
    await check_rows(stream, random.Random(0).choices(keys, k=400))
    await stream.finish()
    slots = {"into": sq.register_buffers([torch.empty(3 * MiB, dtype=torch.uint8) for _ in range(2)])}
    options = {"pool": {}, "views": {"copy": False}, "slots": slots}[how]
    assert await drain(stream, batch_size=150, **options) == keys


async def test_64_writers_wait_for_a_stalled_reader_in_bounded_memory(start, tmp_path):
    sq = await start("64MiB", spill_dir=tmp_path, spill_limit="32MiB")
    stream, engine = await sq.stream("s", tasks=["train"]), psutil.Process((await sq.stats())["engine"]["pid"])
    writers = asyncio.gather(*(fill(stream, 8, 256 * KiB, f"w{writer}-") for writer in range(64)))
    await eventually(lambda: bytes_in(tmp_path) > 30 * MiB)
    _, error = await fill_up(stream, 256 * KiB, "late")
    assert "spill_limit=32" in str(error) and "task 'train' of stream 's' holds" in str(error)
    assert not writers.done() and bytes_in(tmp_path) <= 32 * MiB
    assert engine.memory_info().rss < (64 + 150) * MiB
    reader = asyncio.create_task(drain(stream, task="train", batch_size=16))
    written = {key for keys in await writers for key in keys}
    await stream.finish()
    assert written <= set(await reader)


async def test_a_full_engine_takes_completing_writes_then_new_keys_in_arrival_order(start, tmp_path):
    sq = await start("1MiB", spill_dir=tmp_path, spill_limit="1MiB")
    stream = await sq.stream("s")
    keys, _ = await fill_up(stream, 64 * KiB)
    assert len(keys) >= 24
    late = []
    for index, nbytes in enumerate([100 * KiB, 8, 80 * KiB, 8]):
        late.append(asyncio.create_task(stream.put(f"late{index}", {"x": payload("late", nbytes), "y": 0})))
        await eventually(lambda: _waiting(sq, len(late)))
    for key in keys:
        await stream.put(key, {"y": 1}, timeout=10)
    got = []
    async with stream.consume(["x", "y"], batch_size=1, timeout=30) as batches:
        while len(got) < len(keys) + 4:
            got += (await anext(batches)).keys
    await asyncio.gather(*late)
    assert got == [*keys, "late0", "late1", "late2", "late3"]


async def _waiting(sq, count):
    return (await sq.stats())["memory"]["waiting_writes"] == count


async def test_a_batch_that_neither_tier_can_hold_is_an_error_not_a_hang(start, tmp_path):
    stream = await (await start("1MiB", spill_dir=tmp_path, spill_limit="1MiB")).stream("s")
    reader = asyncio.create_task(drain(stream, batch_size=100))
    with pytest.raises(streamq.CapacityError, match="can never get its batch"):
        await fill(stream, 100, 64 * KiB)
    await stream.finish()
    assert len(await reader) >= 24


@pytest.mark.parametrize("rows", [1, 16])
async def test_scattered_survivors_give_back_disk_and_dram(start, tmp_path, rows):
    sq = await start("4MiB", spill_dir=tmp_path)
    stream, keys = await sq.stream("s", keep=True), [f"k{i}" for i in range(1024)]
    for first in range(0, 1024, rows):
        await put_rows(stream, keys[first : first + rows], 12 * KiB)
    survivors = keys[5::16]
    await stream.delete(set(keys) - set(survivors))

    async def held():
        return bytes_in(tmp_path) + await used_bytes(sq) < 2 * len(survivors) * 12 * KiB

    await eventually(held)
    await check_rows(stream, survivors)


async def test_scattered_survivors_do_not_block_a_full_engine(start, tmp_path):
    stream = await (await start("1MiB", spill_dir=tmp_path, spill_limit="2MiB")).stream("s", keep=True)
    survivors = []
    for unit in range(100):
        await put_rows(stream, keys := [f"k{unit}-{row}" for row in range(16)], 8 * KiB)
        survivors.append(keys.pop(unit % 16))
        await stream.delete(keys)
    await check_rows(stream, survivors)


@pytest.mark.parametrize("spill", [False, True])
async def test_small_survivors_on_every_page_do_not_block_a_large_put(start, tmp_path, spill):
    sq = await start("2MiB", spill_dir=tmp_path if spill else None)
    stream, survivors = await sq.stream("s", keep=True), [f"small{i}" for i in range(450)]
    for key in survivors:
        await stream.put(key, {"x": payload(key, 8)})
        await stream.put(f"after-{key}", {"x": payload(key, 2896)})
    await stream.delete([f"after-{key}" for key in survivors])
    viewed = await stream.get(survivors[:1], copy=False)
    await stream.put("large", {"x": payload("large", MiB)}, timeout=20)
    assert viewed["x"][0].equal(payload(survivors[0], 8))
    await check_rows(stream, [*survivors, "large"])


async def test_a_write_that_finds_only_holes_starts_a_spill_below_the_watermark(tmp_path):
    options = EngineOptions.parse(listen=None, memory="1MiB", spill_dir=tmp_path)
    async with running_engine(options) as engine:
        engine.node.tiers.compaction._repack_after = float("inf")  # so that only a spill can make room
        inventory = engine.node.inventory
        for page in [inventory.allocate(4096) for _ in range(256)]:
            inventory.free(page + 64, 4096 - 64)
            inventory.keep(Copy(next(inventory.new_ids), 1, 64, page))
        await asyncio.wait_for(engine.node.tiers.admission.acquire(512 * KiB), 20)
        assert engine.node.tiers.spill.stats()["written_bytes"] > 0


async def test_a_unit_is_written_once_however_often_it_is_read(start, tmp_path):
    sq = await start("1MiB", spill_dir=tmp_path)
    stream = await sq.stream("s", keep=True)
    keys = await fill(stream, 64, 60 * KiB)
    for key in keys * 4:
        await check_rows(stream, [key])
    stats = await settled(sq)
    assert stats["written_bytes"] <= 64 * 64 * KiB < stats["read_bytes"]


async def test_what_get_reads_often_stays_in_dram(start, tmp_path):
    sq = await start("2MiB", spill_dir=tmp_path)
    stream = await sq.stream("s", keep=True)
    hot = await fill(stream, 4, 64 * KiB, "hot")
    for _ in range(8):
        await check_rows(stream, hot)
    for key in await fill(stream, 100, 64 * KiB):
        await check_rows(stream, [key])
    before = (await settled(sq))["read_bytes"]
    await check_rows(stream, hot)
    assert await spill_stats(sq, "read_bytes") == before > 0


async def test_what_a_consumer_needs_next_is_fetched_before_it_asks(start, tmp_path):
    sq = await start("4MiB", spill_dir=tmp_path)
    stream = await sq.stream("s")
    await fill(stream, 200, 64 * KiB)
    async with stream.consume(["x"], batch_size=1, timeout=30) as batches:
        for _ in range(100):
            await anext(batches)
        unread = 100 * 64 * KiB

        async def ahead():
            stats = await sq.stats()
            return stats["spill"]["only_on_disk_bytes"] < unread - 8 * 64 * KiB and await used_bytes(sq) > MiB // 2

        await eventually(ahead)


async def test_an_idle_engine_with_both_tiers_full_does_not_touch_the_disk(start, tmp_path):
    sq = await start("1MiB", spill_dir=tmp_path, spill_limit="2MiB")
    streams = [await sq.stream(f"s{i}") for i in range(3)]
    for stream in streams[1:]:  # tasks that have been read once, and so compete for the window
        await fill(stream, 6, 30 * KiB)
        async with stream.consume(["x"], batch_size=1) as batches:
            await anext(batches)
    await fill_up(streams[0], 30 * KiB)
    async with streams[0].consume(["x"], batch_size=1, timeout=30) as batches:
        for _ in range(12):
            await anext(batches)
        await fill_up(streams[0], 30 * KiB, "more")

        async def reads_nothing():
            """The engine looks for something to spill or prefetch after every request, so each is a chance to."""
            return len({await spill_stats(sq, "read_bytes") for _ in range(1000)}) == 1

        await eventually(reads_nothing)


async def test_engines_share_a_directory_and_sweep_only_after_the_dead(start, tmp_path):
    async def spill(sq):
        stream = await sq.stream("s", keep=True)
        return stream, await fill(stream, 40, 64 * KiB)

    (tmp_path / "mine.txt").write_text("not the engine's")
    stream, keys = await spill(await start("1MiB", spill_dir=tmp_path))
    with support.serve("--memory", "1MiB", "--spill-dir", tmp_path) as doomed:
        async with streamq.connect(doomed.address) as sq:
            await spill(sq)
    assert len({path.parent for path in segments(tmp_path)}) == 2
    async with streamq.start(memory="1MiB", spill_dir=tmp_path) as sq:
        assert len({path.parent for path in segments(tmp_path)}) == 1
        await spill(sq)
    assert len(list(tmp_path.iterdir())) == 2
    await check_rows(stream, keys)


@pytest.mark.parametrize(("seed", "durable"), [(0, False), (1, False), (2, True), (3, True)])
async def test_random_operations_agree_with_a_dict(start, tmp_path, seed, durable):
    sq = await start("512KiB", spill_dir=tmp_path / "spill", spill_limit="6MiB", data_dir=tmp_path / "data")
    stream = await sq.stream("s", keep=True, durable=durable)

    async def check(model, keys):
        for name in "xy":
            if having := [key for key in keys if name in model[key]]:
                for key, row in zip(having, (await stream.get(having, [name]))[name], strict=True):
                    assert row.equal(model[key][name]), key

    async def work(worker, model):
        rng = random.Random(f"{seed}/{worker}")
        for step in range(120):
            keys = [f"{worker}-{i}" for i in rng.sample(range(24), rng.randint(1, 8))]
            if (dice := rng.random()) < 0.55:
                name = rng.choice("xy")
                rows = [payload(f"{key}{step}", rng.choice([8, 512, 4096, 24 * KiB])) for key in keys]
                await stream.put_many(keys, {name: rows}, timeout=30)
                for key, row in zip(keys, rows, strict=True):
                    model.setdefault(key, {})[name] = row
            elif dice < 0.65:
                await stream.delete(keys)
                for key in keys:
                    model.pop(key, None)
            elif dice < 0.98:
                await check(model, [key for key in keys if key in model])
            else:
                await sq.checkpoint(tmp_path / "checkpoint")
            assert bytes_in(tmp_path / "spill") <= 6 * MiB

    async def check_and_empty():
        for model in models:
            await check(model, list(model))
            await stream.delete(model)
        await until_equal(lambda: used_bytes(sq), 0)
        await until_equal(lambda: bytes_in(tmp_path / "spill") + bytes_in(tmp_path / "data"), 0)

    models = [{} for _ in range(4)]
    await asyncio.gather(*map(work, range(4), models))
    await sq.checkpoint(tmp_path / "checkpoint")
    await check_and_empty()
    await sq.restore(tmp_path / "checkpoint")
    await check_and_empty()
    assert await spill_stats(sq, "only_on_disk_bytes") == await spill_stats(sq, "lost_units") == 0
