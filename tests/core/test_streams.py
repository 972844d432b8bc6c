"""Streams as tables: options, writes, reads and deletes."""

import asyncio

import pytest
import torch

import streamq
from streamq import CapacityError, SampleNotFound, SchemaError, StreamClosed, UsageError
from tests.support import assert_same, drain, fill, payload, task_stats, until_equal, used_bytes


async def test_options_are_fixed_by_whoever_gives_them_first(client, stream):
    await client.stream(stream.name, tasks=["a", "b"])
    await client.stream(stream.name)
    await client.stream(stream.name, tasks=["b", "a"], keep=False)
    for contradiction in ({"tasks": ["a"]}, {"keep": True}):
        with pytest.raises(SchemaError, match=f"{stream.name}.*already has"):
            await client.stream(stream.name, **contradiction)
    with pytest.raises(SchemaError, match=r"'c'.*could miss"):
        await drain(stream, task="c")


async def test_the_first_consumer_declares_its_task(stream):
    keys = await fill(stream, 3)
    await stream.finish()
    assert await drain(stream, task="first") == keys
    with pytest.raises(SchemaError, match="'second'"):
        await drain(stream, task="second")


async def test_a_sample_is_freed_when_every_task_has_it(sq):
    stream = await sq.stream("s", tasks=["a", "b"])
    keys = await fill(stream, 6)
    await stream.finish()
    assert await drain(stream, task="a") == keys
    assert (await stream.get(keys)).keys == keys
    assert await drain(stream, task="b", batch_size=5) == keys
    assert await used_bytes(sq) == 0


async def test_a_kept_stream_admits_any_task_and_holds_until_delete(sq):
    stream = await sq.stream("s", keep=True)
    keys = await fill(stream, 6)
    await stream.finish()
    assert await drain(stream, task="a") == await drain(stream, task="b") == keys
    assert await drain(stream, task="a") == []
    await stream.delete([*keys, "absent", keys[0]])
    assert await used_bytes(sq) == 0


async def test_streams_never_see_each_other(client, stream):
    other = await client.stream(f"{stream.name}-other")
    await stream.put("k", {"x": "a", "only": 1}, tags={"t": 1})
    await stream.delete(["k"])
    await other.put("k", {"x": torch.tensor(2)})
    await stream.delete(["k"])
    batch = await other.get(["k"])
    assert (batch.fields, batch["x"].tolist(), batch.tags) == (["x"], [2], [{}])
    with pytest.raises(SampleNotFound, match=f"'{stream.name}' has no key 'k'"):
        await stream.get(["k"])


async def test_get_gives_rows_in_the_order_asked(stream):
    await fill(stream, 4)
    await stream.put("k3", {"y": 1})
    batch = await stream.get(["k3", "k0", "k3"])
    assert batch.fields == ["x"]
    assert_same(list(batch["x"]), [payload(key) for key in ("k3", "k0", "k3")])
    assert len(await stream.get([])) == 0
    with pytest.raises(KeyError, match="'y'"):
        batch["y"]
    with pytest.raises(SampleNotFound) as caught:
        await stream.get(["k0", "absent"])
    assert caught.value.keys == ["absent"]


async def test_overwrites_free_the_old_bytes_and_keep_the_oldest_version(sq):
    stream = await sq.stream("s")
    await stream.put("k", {"x": torch.zeros(1000), "y": 0}, version=5)
    await stream.put("k", {"y": 1}, version=4)
    for value in range(100):
        await stream.put("k", {"x": torch.full((1000,), value + 0.0)}, version=6)
    batch = await stream.get(["k"])
    assert (batch["x"].values.unique().tolist(), batch["y"], batch.versions) == ([99], [1], [4])
    assert await used_bytes(sq) < 8000


async def test_concurrent_tag_updates_all_survive(stream, shared_address):
    async def tag(name):
        async with streamq.connect(shared_address) as other:
            await (await other.stream(stream.name)).put("k", {}, tags={name: [name]}, create=False)

    await stream.put("k", {"x": 1})
    await asyncio.gather(*map(tag, "ab"), *(stream.put("k", {}, tags={name: [name]}) for name in "cd"))
    assert (await stream.get(["k"])).tags == [{name: [name] for name in "abcd"}]


async def test_put_many_is_all_or_nothing(stream):
    await stream.put("old", {"x": 0})
    for error, message, keys, column, options in [
        (SampleNotFound, "'new'", ["old", "new"], [1, 1], {"create": False}),
        (SchemaError, "duplicate key 'old'", ["old", "new", "old"], [1, 1, 1], {}),
        (SchemaError, "1 rows.*2 keys", ["old", "new"], [1], {}),
        (SchemaError, "object", ["old", "new"], [1, object()], {}),
        (SchemaError, "mix", ["old", "new"], [1, torch.ones(1)], {}),
        (SchemaError, "1 tags", ["old", "new"], [1, 1], {"tags": [{}]}),
        (SchemaError, "list of keys", "old", [1, 1, 1], {}),
    ]:
        with pytest.raises(error, match=message):
            await stream.put_many(keys, {"x": column}, **options)
    assert (await stream.get(["old"]))["x"] == [0]
    with pytest.raises(SampleNotFound):
        await stream.get(["new"])


async def test_bad_arguments_are_refused(stream):
    for key, fields, options in [
        *[(key, {"x": 1}, {}) for key in ("", 7, "k" * 2000, "\ud800")],
        *[("k", fields, {}) for fields in ({1: 1}, {"": 1}, [1])],
        *[("k", {}, {"tags": tags}) for tags in ({"t": torch.ones(1)}, {"t": 2**64}, {1: 1}, "t")],
        *[("k", {}, options) for options in ({"version": 1.5}, {"version": 2**63}, {"timeout": -1})],
    ]:
        with pytest.raises(UsageError):
            await stream.put(key, fields, **options)
    for options in ({"batch_size": 0}, {"size": 1}, {"ack": "never"}, {"into": [torch.ones(1)]}, {"timeout": "1"}):
        with pytest.raises(UsageError):
            stream.consume(["x"], **{"batch_size": 1, **options})
    with pytest.raises(CapacityError, match="1024 fields"):
        await stream.put("k", {f"f{i}": i for i in range(1025)})
    await fill(stream, 1)


async def test_a_late_write_to_a_freed_key_is_refused_until_delete(stream):
    await fill(stream, 1)
    async with stream.consume(["x"], batch_size=1) as batches:
        await anext(batches)
    with pytest.raises(SampleNotFound, match=r"'k0'.*too late"):
        await stream.put("k0", {"reward": 1})
    await stream.delete(["k0"])
    await stream.put("k0", {"reward": 1})
    assert (await stream.get(["k0"])).fields == ["reward"]


async def test_stats_show_the_oldest_incomplete_sample(client, stream):
    await stream.put_many(["old", "young"], {"x": [1, 2]})
    async with stream.consume(["x", "reward"], batch_size=1):
        stats = await task_stats(client, stream)
    assert stats["lacking"] == {"reward": 2}
    assert (stats["oldest_incomplete"]["key"], stats["oldest_incomplete"]["lacks"]) == ("old", ["reward"])


async def test_a_finished_stream_takes_fields_but_no_new_keys(stream):
    await fill(stream, 1)
    await stream.finish()
    await stream.put("k0", {"y": 1})
    with pytest.raises(StreamClosed, match="'new'"):
        await stream.put("new", {"y": 1})


async def test_a_cancelled_get_pins_nothing(sq):
    stream = await sq.stream("s")
    keys = await fill(stream, 2)
    for turns in range(20):
        get = asyncio.ensure_future(stream.get(keys))
        for _ in range(turns):
            await asyncio.sleep(0)
        get.cancel()
        await asyncio.wait([get])
    await stream.delete(keys)
    await until_equal(lambda: used_bytes(sq), 0)


async def _churn(pipe, address):
    async with streamq.connect(address) as sq:
        stream = await sq.stream("s")
        for value in range(1, 400):
            await stream.put("k", dict.fromkeys("ab", torch.full((20_000,), value)))
            if value % 3 == 0:
                await stream.delete(["k"])
            if value == 1:
                pipe.send(pipe.recv())


async def test_a_read_that_races_overwrites_and_deletes_gets_one_whole_write(start, spawn):
    sq = await start("2MiB")
    stream, writer = await sq.stream("s"), spawn(_churn, sq.address)
    writer.send()
    await writer.recv()
    done, reads = asyncio.ensure_future(writer.recv()), 0
    while not (done.done() and reads):
        try:
            batch = await stream.get(["k"], copy=reads % 2 == 0)
        except SampleNotFound:
            await stream.put("k", dict.fromkeys("ab", torch.full((20_000,), 1000)))
            continue
        values = torch.cat([batch["a"].values, batch["b"].values])
        assert values.min() == values.max() > 0
        reads += 1
    await done
