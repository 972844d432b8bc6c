"""Links, field clears, updates, and the parser on a get."""

import asyncio
import operator

import pytest
import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict

import streamq
from streamq.client.archive.calls import scanner_for
from streamq.compat.transfer_queue.lifecycle import attached
from streamq.inner import linking
from streamq.inner.jobs import PUBLIC
from streamq.inner.tables import Tables
from tests.support import assert_same, eventually


def rows(tq, keys, part, name):
    column = tq.kv_batch_get(keys, part, name).get(name)
    return column.tolist() if isinstance(column, NonTensorStack) else list(column.unbind())


def held(part):
    streams = attached().bridge.call(attached().client.stats())["streams"]
    return sum(stream["bytes_held"] for name, stream in streams.items() if name.endswith(part))


def test_a_step_links_its_prompts_and_then_frees_them(tq, part, tmp_path):
    public, inputs = tq.PUBLIC_PARTITION, {"pixels": torch.rand(1 << 18), "grid": torch.ones(1, 3)}
    prompts = TensorDict({"ids": torch.arange(6).view(3, 2), "raw": NonTensorStack("a", "b", "c")}, 3)
    assert tq.kv_exists(["a", "b"], public) == {}
    tq.kv_batch_put(["a", "b", "c"], public, prompts)
    tq.kv_put("mm", public, {"inputs": inputs})
    tq.kv_link(keys=["a0", "a1"], partition_id=part, public_key="a", fields=["ids", "raw"])
    asyncio.run(tq.async_kv_link("b0", part, "b", ["ids", "raw"]))
    tq.kv_link(keys := ["a0", "b0", "a1"], part, "mm", "inputs")
    assert tq.kv_batch_put(keys, part, TensorDict({"r": torch.ones(3)}, 3)).fields == ["ids", "inputs", "r", "raw"]
    assert held(part) < 4096
    tq.kv_put("a1", part, {"raw": "own"})
    tq.save_checkpoint(tmp_path / "saved")
    for _ in range(2):
        assert tq.kv_exists(["b0", "absent"], part) == {"b0": ["ids", "inputs", "r", "raw"]}
        assert tq.kv_describe("a1", part)["a1"]["links"] == {"ids": "a", "inputs": "mm"}
        assert_same(rows(tq, keys, part, "ids"), list(prompts["ids"][[0, 1, 0]]))
        assert_same(found := rows(tq, keys, part, "inputs"), [inputs] * 3)
        found[0]["pixels"].zero_()
        assert_same(found[1], inputs)
        assert rows(tq, keys, part, "raw") == ["a", "b", "own"]
        with pytest.raises(RuntimeError, match="is linked to"):
            tq.kv_clear(["c", "a"], public)
        with pytest.raises(ValueError, match="is linked to"):
            tq.get_client().clear_partition(public)
        assert tq.kv_clear_unlinked_public(stale_keys=["a", "absent"]) == []
        tq.kv_clear("b0", part, fields=["ids", "raw"])
        assert tq.kv_clear_unlinked_public() == ["b"]
        tq.load_checkpoint(tmp_path / "saved")
    tq.kv_clear(keys, part)
    assert tq.kv_clear_unlinked_public() == ["a", "b", "mm"]
    assert asyncio.run(tq.async_kv_clear_unlinked_public(stale_keys=["c"])) == ["c"]
    assert held(public) == 0


async def test_links_and_hidden_fields_outlast_a_restart_and_go_to_the_job_that_loads_them(start, tmp_path):
    async def hidden(stored):
        return {"log": [[1]]}

    image = torch.rand(1 << 18)
    async with streamq.start(memory="64MiB", data_dir=tmp_path / "data") as sq:
        tables = Tables(sq, "old", True, True)
        await tables.write(PUBLIC, ["linked", "left"], {"image": [image, None]})
        await linking.link(tables, "train", ["a"], "linked", ["image"])
        await linking.link(tables, "train", ["b"], "left", ["image"])
        await linking.update(tables, "train", ["a"], ["log"], hidden, False)
        await tables.delete("train", ["b"])
        await tables.checkpoint(tmp_path / "saved")
    sq = await start(data_dir=tmp_path / "data")
    old, new = (Tables(sq, job, True, True) for job in ("old", "new"))
    await new.restore(tmp_path / "saved")
    for tables in old, new:
        assert await linking.clear_unlinked(tables, []) == ["left"]
        assert (await tables.describe("train", ["a"])).fields == ["image"]
        assert await tables.rows("train", ["a"], "log", unfinal=True) == [[1]]
        assert_same(await tables.rows("train", ["a"], "image", unfinal=False), [image])
        await tables.delete("train", ["a"])
        assert await linking.clear_unlinked(tables, []) == ["linked"]


@pytest.mark.parametrize("is_dropped", [False, True])
async def test_a_recorder_gets_what_a_cleared_key_linked_to_though_that_is_cleared_too(start, is_dropped):
    sq, prompt = await start(), {"image": {"pixels": torch.rand(1 << 18)}, "text": "a prompt"}
    tables = Tables(sq, "job", True, False)
    await tables.write(PUBLIC, ["p"], prompt)
    await linking.link(tables, "train", ["a", "b"], "p", list(prompt))
    train, public = await tables.open("train"), await tables.open(PUBLIC)
    recorder = scanner_for(train._channel, train._read, None, None, order="leaving")
    await recorder.next_page()
    await tables.delete("train", ["a", "b"])
    assert await linking.clear_unlinked(tables, []) == ["p"]
    if is_dropped:
        await tables.drop("train")
    else:
        seen = await recorder.next_page()
        assert_same([{name: part[name][row] for name in prompt} for part, row, _ in seen], [prompt] * 2)

    async def is_freed():
        return not (await sq.stats())["streams"][public.name]["bytes_held"]

    await eventually(is_freed)


def test_a_link_that_cannot_be_made_creates_nothing(tq, part):
    tq.kv_put(part, tq.PUBLIC_PARTITION, {"x": 1})
    for error, why, *arguments in [
        (RuntimeError, "no key 'absent'", "k", part, "absent", "x"),
        (RuntimeError, "no field 'y'", "k", part, part, ["x", "y"]),
        (RuntimeError, "cannot have links", "k", tq.PUBLIC_PARTITION, part, "x"),
        (ValueError, "'k'", ["k", "k"], part, part, "x"),
        (ValueError, "is empty", "k", part, part, []),
    ]:
        with pytest.raises(error, match=why):
            tq.kv_link(*arguments)
    with pytest.raises(RuntimeError, match="no key 'k'"):
        tq.kv_describe("k", part)
    tq.kv_link("k", part, part, "x")
    with pytest.raises(RuntimeError, match="links to a field"):
        tq.kv_update("k", part, {"x": 1}, operator.add)
    tq.kv_update(part, tq.PUBLIC_PARTITION, {"x": 1}, operator.add)
    assert rows(tq, "k", part, "x") == [2]
    tq.get_client().clear_partition(part)
    assert tq.kv_clear_unlinked_public() == [part]


def test_a_cleared_field_is_freed_and_can_be_put_again(tq, part):
    tq.kv_put("k", part, {"image": torch.rand(1 << 18), "x": 1}, {"tag": 2})
    tq.kv_clear(["k", "absent"], part, "image")
    assert (tq.kv_exists("k", part), tq.kv_list(part)[part]) == ({"k": ["x"]}, {"k": {"tag": 2}})
    assert held(part) < 4096
    assert tq.kv_put("k", part, {"image": None}).fields == ["image", "x"]


def test_an_update_is_hidden_until_it_is_final(tq, part):
    def join(old, new):
        return torch.cat([old, new]) if isinstance(old, torch.Tensor) else old + new

    tq.kv_put("a", part, {"x": 1}, {"tag": 2})
    for turn in range(2):
        meta = tq.kv_update("a", part, {"ids": torch.tensor([turn]), "log": [turn]}, join, finalize=False)
    assert (meta.fields, meta.tags, list(tq.kv_batch_get("a", part).keys())) == (["x"], [{"tag": 2}], ["x"])
    assert tq.kv_describe("a", part) == {
        "a": {"fields": ["ids", "log", "x"], "unfinalized": ["ids", "log"], "links": {}}
    }
    more = TensorDict({"ids": torch.tensor([[2], [3]]), "log": NonTensorStack("new", "s")}, 2)
    with pytest.raises(RuntimeError, match="merge_fn failed on field 'log' of 'a'"):
        tq.kv_batch_update(["b", "a"], part, more, join)
    assert list(tq.kv_exists(["a", "b"], part)) == ["a"]
    assert tq.kv_batch_update(["b", "a"], part, more.select("ids"), join).fields == ["ids"]
    assert [row.tolist() for row in rows(tq, ["a", "b"], part, "ids")] == [[0, 1, 3], [2]]
    tq.kv_update("a", part, {"log": []}, join)
    assert rows(tq, "a", part, "log") == [[0, 1]]
    assert tq.kv_update("new", part, {"log": [0]}, join, finalize=False).fields == []
    tq.kv_update("new", part, {"log": [1]}, join)
    assert rows(tq, "new", part, "log") == [[0, 1]]


def test_a_hidden_update_may_create_its_key_or_hide_a_first_field(tq, part):
    tq.kv_put("old", part, {"x": [1]})
    for key in "old", "new":
        tq.kv_update(key, part, {"x": [2]}, operator.add, finalize=False)
        assert tq.kv_exists(key, part) == {key: []}
        tq.kv_update(key, part, {"x": NonTensorData([3])}, operator.add)
    assert rows(tq, ["old", "new"], part, "x") == [[1, 2, 3], [2, 3]]


async def test_no_update_is_lost_to_another_write(tq, part):
    def overtaken(old, new):
        if old == [1]:
            tq.kv_put("k", part, {"x": [2]})
        new[:0] = old
        return new

    await tq.async_kv_put("k", part, {"x": [1]})
    await tq.async_kv_update("k", part, {"x": [3]}, overtaken)
    await asyncio.gather(*(tq.async_kv_update("k", part, {"x": [n]}, operator.add) for n in range(4, 20)))
    [found] = (await tq.async_kv_batch_get("k", part)).get("x").tolist()
    assert sorted(found) == list(range(2, 20))


def test_a_parser_cuts_the_rows_of_a_get_and_not_the_stored_ones(tq, part):
    def cut(data, args):
        data["ids"] = [ids.add_(1)[:n] for ids, n in zip(data["ids"], args, strict=True)]
        return data | {"text": [text.upper() for text in data["text"]]}

    keys, data = ["a", "b"], TensorDict({"ids": torch.arange(8).view(2, 4), "text": NonTensorStack("x", "y")}, 2)
    tq.kv_batch_put(keys, part, data)
    for got in (
        tq.kv_batch_get(keys, part, data_parser=cut, parser_args=[1, 3]),
        asyncio.run(tq.async_kv_batch_get(keys, part, None, cut, [1, 3])),
    ):
        assert ([row.tolist() for row in got["ids"].unbind()], got.get("text").tolist()) == (
            [[1], [5, 6, 7]],
            ["X", "Y"],
        )
    for error, why, *arguments in [
        (ValueError, "needs a data_parser", None, [1, 2]),
        (ValueError, "each of the 2 keys", cut, [1]),
        (RuntimeError, "data_parser failed: TypeError", cut, None),
        (RuntimeError, "2 values for each", lambda data, _: data | {"text": []}, None),
    ]:
        with pytest.raises(error, match=why):
            tq.kv_batch_get(keys, part, None, *arguments)
