"""Fields that grow, and fields that samples share."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import streamq
from tests.batches.helpers import GROUPS, checked, consume, members, put, ranks, tags_of, take, together, tokens
from tests.support import assert_same, eventually, payload, until_equal, used_bytes
from tests.tiers.helpers import KiB, settled, spill_stats


async def followed(stream, key, field="x", **options):
    return [
        (offset, value.tolist(), version)
        async for value, offset, version in stream.follow(key, field, **{"timeout": 30, **options})
    ]


async def _generate_and_wait(pipe, address, name):
    async with streamq.connect(address) as sq:
        stream = await sq.stream(name)
        for offset in 0, 2:
            await stream.append("a", {"x": tokens("a", 7)[offset : offset + 2], "text": "ab"}, offset=offset, version=1)
        pipe.send("written")
        await asyncio.Event().wait()


async def test_another_worker_resumes_an_unsealed_sample(client, stream, spawn):
    worker = spawn(_generate_and_wait, client.address, stream.name)
    await worker.recv()
    worker.kill()
    async with consume(stream, ["x", "text"], timeout=0.1) as batches:
        with pytest.raises(streamq.Timeout, match="1 have 'x' unsealed"):
            await anext(batches)
        so_far = await stream.get(["a"])
        assert (len(so_far["x"][0]), so_far["text"], so_far.sealed("x")) == (4, ["abab"], [False])
        for _ in range(2):
            await stream.append("a", {"x": tokens("a", 7)[4:], "text": "c"}, offset=4, version=2)
        await stream.seal("a")
        batch = await anext(batches)
    assert (checked(batch), batch["text"], batch.versions, batch.sealed("x")) == (["a"], ["ababc"], [1], [True])
    assert batch.chunks("x") == [[(0, 2, 1), (2, 2, 1), (4, 3, 2)]]


@pytest.mark.parametrize(
    ("chunks", "whole"),
    [
        ([torch.ones(2, 3), torch.ones(0, 3), torch.ones(1, 3)], torch.ones(3, 3)),
        ([torch.ones(0), torch.ones(2)], torch.ones(2)),
        ([np.ones((1, 2)), np.ones((2, 2))], np.ones((3, 2))),
        ([[{"role": "user"}], [{"role": "tool"}]], [{"role": "user"}, {"role": "tool"}]),
        ([b"a", b"", b"b"], b"ab"),
    ],
)
async def test_chunks_that_are_sent_at_once_join_in_order(stream, chunks, whole):
    await asyncio.gather(*(stream.append(key, {"x": chunk}) for chunk in chunks for key in "ab"))
    for value in (await stream.get(["a", "b"]))["x"]:
        assert_same(value, whole)


async def test_a_bad_chunk_is_refused_alone_and_changes_nothing(stream):
    await stream.append("a", {"x": torch.arange(2)})
    await stream.put("whole", {"x": torch.arange(2)})
    await stream.append("sealed", {"x": torch.arange(2)}, seal=True)
    bad = {
        "neither goes on": stream.append("a", {"x": torch.arange(2)}, offset=1),
        "float32": stream.append("a", {"x": torch.ones(2)}),
        "(*, 2)": stream.append("a", {"x": torch.ones(2, 2, dtype=torch.int64)}),
        "first dimension": stream.append("a", {"x": torch.tensor(1)}),
        "written whole": stream.append("whole", {"x": torch.arange(2)}),
        "is sealed": stream.append("sealed", {"x": torch.arange(2)}),
        "no field 'y'": stream.seal("a", ["y"]),
        "no key 'absent'": stream.seal("absent"),
    }
    *errors, good = await asyncio.gather(
        *bad.values(), stream.append("b", {"x": torch.arange(2)}), return_exceptions=True
    )
    for text, error in zip(bad, errors, strict=True):
        assert isinstance(error, streamq.SchemaError | streamq.SampleNotFound) and text in str(error)
    batch = await stream.get(["a", "whole", "sealed", "b"])
    assert good is None and [row.tolist() for row in batch["x"]] == [[0, 1]] * 4


async def test_appending_costs_each_byte_once_and_a_put_frees_the_chunks(sq):
    stream = await sq.stream("s")
    for _ in range(200):
        await stream.append("a", {"x": torch.arange(512)})
    assert (await sq.stats())["streams"]["s"]["bytes_written"] < 1.1 * 200 * 4 * KiB
    before = await used_bytes(sq)
    await put(stream, "a")
    assert checked(await stream.get(["a"])) and await used_bytes(sq) < before - 190 * 4 * KiB


async def test_a_follower_gets_every_chunk_though_the_sample_is_consumed_first(client, stream):
    async with consume(stream) as batches:
        eager = asyncio.ensure_future(followed(stream, "a"))
        await stream.append("a", {"x": tokens("a")[:1]}, version=1)
        slow = stream.follow("a", "x", timeout=30)
        assert (await anext(slow)).offset == 0
        await stream.append("a", {"x": tokens("a")[1:]}, version=2)
        await stream.seal("a")
        assert await followed(stream, "a", offset=2) == [(2, tokens("a")[2:].tolist(), 2)]
        assert await take(batches) == ["a"]
    assert await eager == [(0, tokens("a")[:1].tolist(), 1), (1, tokens("a")[1:].tolist(), 2)]
    assert [chunk.value.tolist() async for chunk in slow] == [tokens("a")[1:].tolist()]
    with pytest.raises(streamq.SampleNotFound, match="will not grow"):
        await followed(stream, "a")


@pytest.mark.parametrize(
    ("end", "error", "text"),
    [
        (lambda stream: stream.mark_failed("a", "oom"), streamq.ProducerFailed, "marked failed: oom"),
        (lambda stream: stream.fail("oom"), streamq.ProducerFailed, "failed: oom"),
        (lambda stream: stream.delete(["a"]), streamq.SampleNotFound, "will not grow"),
    ],
)
async def test_a_follower_hears_that_no_more_will_come(stream, end, error, text):
    await stream.append("a", {"x": tokens("a")})
    with pytest.raises(streamq.Timeout, match="did not grow past 3"):
        await followed(stream, "a", timeout=0)
    chunks = stream.follow("a", "x", timeout=30)
    await anext(chunks)
    with pytest.raises(error, match=text):
        await asyncio.gather(anext(chunks), end(stream))


async def test_a_shared_field_is_stored_once_and_fits_a_slot_once(sq):
    stream, images = await sq.stream("s"), {name: payload(name, 1024 * KiB) for name in "ab"}
    for name, image in images.items():
        await stream.put_shared(members(name, 8), {"image": image, "prompt": name}, tags={"g": name})
    await put(stream, members("ab", 8))
    assert (await sq.stats())["streams"]["s"]["bytes_written"] < 2100 * KiB
    await stream.put("b-7", {"image": images["a"][:5]})
    buffers = sq.register_buffers([torch.empty(2100 * KiB, dtype=torch.uint8)])
    options = {"group_by": "g", "group_size": 8, "batch_size": 16, "into": buffers}
    async with consume(stream, ["x", "image", "prompt"], **options) as batches:
        batch = await anext(batches)
        values, rows = batch.shared("image")
        assert (checked(batch), batch["prompt"]) == (members("ab", 8), ["a"] * 8 + ["b"] * 8)
        assert rows == [0] * 8 + [1] * 7 + [2]
        assert_same(list(values), [*images.values(), images["a"][:5]])
    await eventually(lambda: _holds_less(sq, 1024 * KiB))


async def _holds_less(sq, nbytes):
    memory = (await sq.stats())["memory"]
    return memory["used_bytes"] - memory["slab_bytes"] < nbytes


async def test_chunks_and_shared_fields_come_back_from_disk(start, tmp_path):
    sq = await start(memory="1MiB", spill_dir=tmp_path)
    stream, names = await sq.stream("s"), list(map(str, range(24)))
    for name in names:
        await stream.put_shared(members([name]), {"image": payload(name, 64 * KiB)}, tags={"g": name})
    for part in range(3):  # they share units, some of whose rows then die
        await asyncio.gather(
            *(stream.append(key, {"x": tokens(key, 3000).split(1000)[part]}, version=part) for key in members(names))
        )
    await stream.delete(members(names[::3]))
    del names[::3]
    await settled(sq)
    assert [row for _, row, _ in await _first_chunks(stream, "1-0", 3)] == tokens("1-0", 3000).view(3, -1).tolist()
    await asyncio.gather(*map(stream.seal, members(names)))
    await stream.finish()

    async def read(batches):
        keys = []
        async for batch in batches:
            keys += checked(batch)
            assert batch.chunks("x") == [[(0, 1000, 0), (1000, 1000, 1), (2000, 1000, 2)]] * 4
            assert len(batch.shared("image").values) == 2
            assert_same(list(batch["image"]), [payload(tags_of(key)["g"], 64 * KiB) for key in batch.keys])
        return keys

    async with ranks(stream, fields=["x", "image"], batch_size=8, **GROUPS) as consumers:
        first, second = await together(read, consumers)
    assert sorted(first + second) == sorted(members(names)) and await spill_stats(sq, "written_bytes")
    await until_equal(lambda: spill_stats(sq, "only_on_disk_bytes"), 0)


async def _first_chunks(stream, key, count):
    chunks = stream.follow(key, "x", timeout=30)
    found = [await anext(chunks) for _ in range(count)]
    await chunks.aclose()
    return [(offset, value.tolist(), version) for value, offset, version in found]


def test_the_blocking_api_has_it_all(shared_address, no_leaks):
    with streamq.sync.connect(shared_address) as sq, ThreadPoolExecutor(2) as threads:
        stream = sq.stream("blocking batches")
        with consume(stream, ["x", "prompt"], batch_size=4, max_staleness=0, group_policy="drop", **GROUPS) as batches:
            stream.advance(4)
            tagged = threads.submit(stream.wait_tags, stream.list_tags().cursor, timeout=30)
            dropped = threads.submit(stream.wait_drops, 0, timeout=30)
            for name in "ab":
                with stream.pace(2, timeout=30) as version:
                    stream.put_shared(members(name), {"prompt": name}, tags={"g": name})
                    for key in members(name):
                        stream.append(key, {"x": tokens(key)[:1]}, offset=0, version=version)
                        chunks = stream.follow(key, "x", timeout=30)
                        assert next(chunks).version == 4
                        stream.append(key, {"x": tokens(key)[1:]}, offset={"x": 1}, version=version)
                        stream.seal(key, ["x"])
                        assert [chunk.offset for chunk in chunks] == [1]
            batch = next(batches)
            assert (checked(batch), batch.shared("prompt")) == (members("ab"), (["a", "b"], [0, 0, 1, 1]))
            batch.reject("b")
            assert dropped.result().drops[0].group == "b" and tagged.result().tags["a-0"] == {"g": "a"}
            stream.mark_failed("c-0", "no", tags={"g": "c"})
        assert [drop.reason for drop in stream.list_drops(1).drops] == ["failed", "group_failed"]
