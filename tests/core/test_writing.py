"""Coalescing, pipelined puts, cancellation, and writing in place."""

import asyncio

import pytest
import torch

import streamq
from streamq import CapacityError, SampleNotFound, SchemaError
from tests.support import assert_same, drain, fill, payload, until_equal, used_bytes


async def counters(sq, stream):
    return (await sq.stats())["streams"][stream.name]


async def test_concurrent_puts_travel_as_one_unit(client, stream):
    keys = [f"k{i}" for i in range(64)]
    await asyncio.gather(*(stream.put(key, {"x": payload(key), "name": key}) for key in keys))
    stats = await counters(client, stream)
    assert stats["samples_per_unit"] == 64 and 64 * 256 < stats["bytes_per_unit"] < 64 * 300
    assert (await stream.get(keys))["name"] == keys


async def test_a_coalesced_unit_is_capped(client, stream):
    await asyncio.gather(*(stream.put(f"k{i}", {"x": torch.ones(1 << 16)}) for i in range(64)))
    assert 1 << 21 < (await counters(client, stream))["bytes_per_unit"] <= 1 << 22


async def test_a_lone_put_waits_for_no_timer(stream, monkeypatch):
    loop = asyncio.get_running_loop()
    with monkeypatch.context() as patch:
        patch.setattr(loop, "time", lambda now=loop.time(): now)  # noqa: B008
        keys = await fill(stream, 3)
    assert (await stream.get(keys)).keys == keys


async def test_a_bad_sample_fails_only_its_own_caller(start):
    stream = await (await start("1MiB")).stream("s")
    await stream.put("first", {"x": payload("first")})
    bad = {"k3": object(), "k7": torch.ones(2), "k8": "text", "k20": torch.arange(1 << 18) << 32}
    keys = [f"k{i}" for i in range(32)]
    puts = [stream.put(key, {"x": bad.get(key, payload(key))}) for key in keys]
    errors = dict(zip(keys, map(type, await asyncio.gather(*puts, return_exceptions=True)), strict=True))
    assert [errors.pop(key) for key in bad] == [SchemaError, SchemaError, SchemaError, CapacityError]
    await stream.finish()
    assert sorted(await drain(stream)) == sorted(["first", *errors])


async def test_writes_to_one_key_apply_in_order(stream):
    await asyncio.gather(*(stream.put("k", {"x": i, **({"y": i} if i % 2 else {})}) for i in range(21)))
    batch = await stream.get(["k"])
    assert (batch["x"], batch["y"]) == ([20], [19])


async def test_the_caller_may_change_its_values_once_a_call_returns(stream):
    tensor, nested, tags = torch.zeros(8), [torch.zeros(1)], {"t": [0]}
    for i in range(20):
        await (stream.submit if i % 4 else stream.put)(f"k{i}", {"x": tensor, "n": nested}, tags=tags)
        tensor += 1
        nested[0] += 1
        tags["t"][0] += 1
    await stream.flush()
    batch = await stream.get([f"k{i}" for i in range(20)])
    assert batch["x"].padded()[:, -1].tolist() == [row[0].item() for row in batch["n"]] == list(range(20))
    assert batch.tags == [{"t": [i]} for i in range(20)]


async def test_a_cancelled_put_is_whole_or_absent_and_reads_nothing_later(sq):
    stream = await sq.stream("s")
    for turns in range(24):
        tensor = torch.ones(2 << 20 if turns % 2 else 8)  # a large one waits for a grant before it is read
        put = asyncio.ensure_future(stream.put("k", {"a": tensor, "b": 1}))
        for _ in range(turns // 2):
            await asyncio.sleep(0)
        put.cancel()
        tensor.zero_()
        await asyncio.wait([put])
        await stream.put("k", {"after": 1})
        batch = await stream.get(["k"])
        assert batch.fields == ["after"] or (batch["a"].values.all() and batch["b"] == [1])
        await stream.delete(["k"])
    await until_equal(lambda: used_bytes(sq), 0)


async def test_a_loop_of_submits_is_coalesced_and_keeps_its_order(client, stream):
    samples = {f"k{i}": payload(f"k{i}", 8 + i % 50 * 64) for i in range(2000)}
    for key, value in samples.items():
        await stream.submit(key, {"x": value})
    await stream.finish()
    assert (await counters(client, stream))["samples_per_unit"] > 1
    assert await drain(stream, batch_size=256) == list(samples)


async def test_flush_names_the_puts_that_failed_once(stream):
    await stream.put("a", {"x": 1})
    for key in "bacd":
        await stream.submit(key, {"x": 2}, create=key == "d")
    with pytest.raises(SampleNotFound) as caught:
        await stream.flush()
    assert sorted(caught.value.keys) == ["b", "c"]
    await stream.flush()
    assert (await stream.get(["a", "d"]))["x"] == [2, 2]


async def test_closing_a_client_flushes_every_stream(stream, shared_address):
    with pytest.raises(SampleNotFound):
        async with streamq.connect(shared_address) as other:
            failing, sound = await other.stream(f"{stream.name}-failing"), await other.stream(stream.name)
            await failing.submit("absent", {}, create=False)
            for value in range(50):
                await sound.submit("k", {"x": value})
    assert (await stream.get(["k"]))["x"] == [49]


async def test_a_reservation_is_the_sample(sq):
    stream = await sq.stream("s")
    specs = {"x": ((1024, 1024), torch.float32), "s": ((), torch.int8), "e": ((0,), torch.bool)}
    async with stream.reserve("k", specs, {"name": "n"}, tags={"t": 1}, version=2) as out:
        out["x"].copy_(expected := torch.rand(1024, 1024, requires_grad=True))
        out["s"].fill_(7)
        with pytest.raises(SampleNotFound):
            await stream.get(["k"])
    assert out["x"].numel() == 0
    assert (await sq.stats())["memory"]["resident_bytes"] <= 2 * expected.nbytes  # two units would not fit
    batch = await stream.get(["k"], copy=False)
    assert_same([batch["x"][0], batch["s"].tolist(), batch["e"].shapes], [expected, [7], [(0,)]])
    assert (batch["name"], batch.tags, batch.versions) == (["n"], [{"t": 1}], [2])


async def test_reserve_many(stream):
    async with stream.reserve_many(["a", "b"], {"x": ((2, 3), torch.int64)}, {"n": [1, 2]}) as out:
        torch.arange(6, out=out["x"].view(-1))
    batch = await stream.get(["b", "a"])
    assert (batch["x"].padded().tolist(), batch["n"]) == ([[3, 4, 5], [0, 1, 2]], [2, 1])


async def test_a_reservation_that_fails_leaves_nothing(sq):
    stream, specs = await sq.stream("s"), {"x": ((1000,), torch.int64)}
    with pytest.raises(ZeroDivisionError):
        async with stream.reserve("k", specs):
            raise ZeroDivisionError
    with pytest.raises(SchemaError, match="replaced"):
        async with stream.reserve("k", specs) as out:
            out["x"] = torch.arange(1000)
    with pytest.raises(SchemaError, match="shape"):
        stream.reserve("k", {"x": ((-1,), torch.int64)})
    assert (await counters(sq, stream))["samples"] == 0
    await until_equal(lambda: used_bytes(sq), 0)


@pytest.mark.parametrize("escape", [lambda tensor: tensor[:], torch.Tensor.numpy], ids=["view", "numpy"])
async def test_a_view_that_escapes_a_reservation_changes_no_sample(sq, escape):
    stream = await sq.stream("s")
    async with stream.reserve("k", {"x": ((32,), torch.int64)}) as out:
        view = escape(out["x"].copy_(payload("k")))
    keys = await fill(stream, 8)
    view[:] = 0
    await stream.finish()
    assert await drain(stream) == ["k", *keys]
    assert await used_bytes(sq) > 0
    del view
    await until_equal(lambda: used_bytes(sq), 0)


@pytest.mark.parametrize("share", [0.47, 0.6])
async def test_an_escaped_view_with_no_room_for_its_copy_does_not_hang(start, share):
    stream, views = await (await start(1 << 20)).stream("s"), []
    try:
        async with stream.reserve("k", {"x": ((int(share * (1 << 20)),), torch.uint8)}, timeout=2) as out:
            views.append(out["x"].fill_(1)[:])
    except CapacityError as error:
        assert "outlives" in str(error)
    else:
        assert (await stream.get(["k"]))["x"].values.all()


async def test_what_was_submitted_before_fail_is_delivered(stream):
    for value in range(20):
        await stream.submit(f"k{value}", {"x": value})
    await stream.fail("the next one broke")
    async with stream.consume(["x"], batch_size=20) as batches:
        assert (await anext(batches))["x"] == list(range(20))
