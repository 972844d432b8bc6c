"""Values as users hold them, mini-batches, and clients with no `with`."""

import asyncio
import enum
import uuid

import numpy as np
import pytest
import torch
from tensordict import TensorDict

import streamq
from tests.support import assert_same, python

SCHEMA = {"ids": torch.int32, "reward": torch.float32, "mask": torch.bool, "big": torch.int64, "half": torch.float16}


async def test_a_schema_converts_every_kind_of_write_from_any_client(client, stream):
    async with streamq.connect(client.address) as other:
        early = await other.stream(stream.name)
        await client.stream(stream.name, schema=SCHEMA)
        await other.streams()  # the news of the schema comes ahead of this answer
        await early.put("a", {"ids": [1, 2], "reward": 1, "text": [1]})
    await stream.submit("b", {"ids": np.array([3.0, 4.0])[::-1], "reward": np.float64(0.5)})
    await stream.flush()
    await stream.put_many(["c", "d"], {"ids": torch.tensor([[5], [6]]), "reward": [None, True]})
    await stream.put_shared(["e"], {"ids": [], "reward": 2.0})
    await stream.append("f", {"ids": (7,)})
    await stream.append("f", {"ids": [8]}, seal=True)
    await stream.put("f", {"reward": 3, "big": [2**62 + 1, 1.0]})
    batch = await stream.get(list("abcdef"), ["ids", "reward"])
    assert batch["ids"].dtype == torch.int32 and batch["reward"].dtype == torch.float32
    assert [row.tolist() for row in batch["ids"]] == [[1, 2], [4, 3], [5], [6], [], [7, 8]]
    assert batch["reward"].nan_to_num(-1).tolist() == [1, 0.5, -1, 1, 2, 3]
    assert (await stream.get(["a"]))["text"] == [[1]]
    assert (await stream.get(["f"]))["big"][0].tolist() == [2**62 + 1, 1]


async def test_a_schema_never_changes_a_value(client, stream):
    await stream.put("old", {"text": "x"})
    await client.stream(stream.name, schema=SCHEMA)
    refused = {
        "ids": [[2**31], np.array([-(2**31) - 1]), [1.5], [float("nan")], [[1], [1, 2]], "12", [1, None], [1j]],
        "big": [[2**63], [2**64], [-1, 2**63], torch.tensor([0.5]), float("inf")],
        "mask": [[2], torch.tensor([-1])],
        "half": [1e6, [10**400]],
    }
    for name, values in refused.items():
        for value in values:
            with pytest.raises(streamq.SchemaError, match=f"field '{name}' is torch"):
                await stream.put("k", {name: value})
    for schema in {"ids": torch.int64}, {"text": torch.int64}, {"ids": "int32"}:
        with pytest.raises(streamq.SchemaError):
            await client.stream(stream.name, schema=schema)
    with pytest.raises(streamq.SchemaError, match="int32 in its schema"):
        async with stream.reserve("k", {"ids": ((2,), torch.int64)}):
            pass


async def test_a_row_of_a_nested_tensordict_is_the_same_from_put_and_put_many(stream):
    rows = TensorDict({"x": torch.rand(2, 3), "image": {"pixels": torch.rand(2, 4), "note": "hi"}, "text": "t"}, [2])
    await stream.put_many(["a", "b"], rows)
    await stream.put("c", rows[1])
    await stream.submit("d", rows[1])
    await stream.flush()
    batch = await stream.get(["b", "c", "d"])
    assert sorted(batch.fields) == ["image", "text", "x"]
    for name in batch.fields:
        assert_same(batch[name][1], batch[name][0])
        assert_same(batch[name][2], batch[name][0])


async def test_tags_take_uuids_and_enums_as_strings_and_a_key_names_the_remedy(stream):
    uid, status = uuid.uuid4(), enum.Enum("Status", {"DONE": "done"}, type=str)
    await stream.put("k", {"x": 1}, tags={"uid": uid, "all": [status.DONE]})
    assert (await stream.get(["k"])).tags == [{"uid": str(uid), "all": ["done"]}]
    for key in 7, uid:
        with pytest.raises(streamq.SchemaError, match=r"str\(key\)"):
            await stream.put(key, {"x": 1})


@pytest.mark.parametrize("layout", ["ragged", "padded", "packed"])
async def test_some_rows_are_a_batch(client, stream, layout):
    keys, rows = list("abcdef"), [torch.full((n, 2), n) for n in (3, 0, 1, 4, 2, 5)]
    rows[2] = None
    await stream.put_shared(keys[:3], {"prompt": torch.arange(40)})
    await stream.put_shared(keys[3:], {"prompt": torch.arange(50)})
    columns = {"ids": rows, "reward": [torch.tensor(1.0), None] * 3, "text": keys}
    await stream.put_many(keys, columns, tags=[{"uid": i // 3} for i in range(6)], version=list(range(6)))
    options = {"layout": layout, "into": client.register_buffers([torch.empty(1 << 16)]), "ack": "manual"}
    async with stream.consume([*columns, "prompt"], batch_size=6, group_by="uid", group_size=3, **options) as batches:
        batch = await anext(batches)
        mask = torch.tensor([True, False] * 3)
        picks = [batch[1:4], batch[[5, -6, 2, 5]], batch[mask], batch[::-1][1:3], batch[4:4], *batch.split(4)]
        wanted = [[1, 2, 3], [5, 0, 2, 5], [0, 2, 4], [4, 3], [], [0, 1, 2, 3], [4, 5]]
        for part, picked in zip(picks, wanted, strict=True):
            assert part.versions == picked and part["text"] == part.keys == [keys[row] for row in picked]
            assert type(part["ids"]) is type(batch["ids"])
            assert_same(list(part["ids"]), [rows[row] for row in picked])
            assert part.valid("reward").tolist() == [row % 2 == 0 for row in picked]
            values, index = part.shared("prompt")
            assert [len(values[at]) for at in index] == [40 if row < 3 else 50 for row in picked]
        assert picks[0].groups == {0: [0, 1], 1: [2]} and len(picks[1].shared("prompt").values) == 2
        picks[-1]["ids"].values.fill_(-1)
        assert batch["ids"][4].unique().tolist() == [-1] and batch["ids"][3].unique().tolist() == [4]
        with pytest.raises(streamq.UsageError, match="the whole of it"):
            await picks[0].ack()
        await batch.ack()
        with pytest.raises(streamq.LeaseExpired):
            picks[0]["ids"]


async def test_a_client_needs_no_with(no_leaks, shared_address):
    sq = await asyncio.ensure_future(streamq.start(memory="8MiB"))  # opened in one task, and closed in another
    other = await streamq.connect(sq.address)
    await (await other.stream("s")).submit("k", {"x": 1})
    await other.aclose()
    await other.aclose()
    assert (await (await sq.stream("s")).get(["k"]))["x"] == [1]
    await sq.aclose()
    with pytest.raises(streamq.EngineUnavailable):
        await streamq.connect(sq.address)
    blocking = streamq.sync.connect(shared_address)
    stream = blocking.stream(uuid.uuid4().hex)
    stream.put("k", {"x": 1})
    assert [batch.keys for batch in stream.scan()] == [["k"]]
    blocking.close()
    with pytest.raises(streamq.EngineUnavailable):
        blocking.streams()


_FORGETFUL = """
import asyncio, gc, sys, streamq
async def main():
    await streamq.start(memory="8MiB")
    await (await (await streamq.connect(sys.argv[1])).stream(sys.argv[2])).submit("a", {"x": 1})
asyncio.run(main())
stream = streamq.sync.connect(sys.argv[1]).stream(sys.argv[2])
gc.collect()
stream.submit("b", {"x": 2})
"""


async def test_clients_that_are_never_closed_flush_and_exit_in_silence(client, stream):
    done = python("-c", _FORGETFUL, client.address, stream.name)
    assert (done.returncode, done.stderr) == (0, "")
    assert (await stream.get(["a", "b"]))["x"] == [1, 2]


async def test_numpy_rows_are_laid_out_and_measured(client):
    stream, rows = await client.stream(uuid.uuid4().hex, keep=True), [np.arange(n) % 99 for n in (3, 200_000, 0, 4)]
    await stream.submit("a", {"ids": rows[0], "other": rows[0]})
    await stream.flush()
    await stream.put_many(list("bc"), {"ids": rows[1:3], "other": [[1], None]})
    await stream.append("d", {"ids": rows[3][:1], "other": "x"})
    await stream.append("d", {"ids": rows[3][1:]})
    await stream.seal("d")
    await stream.submit("e", {"ids": None, "other": rows[0]})
    await stream.finish()
    assert_same((await stream.get(list("abcde")))["ids"], [*rows, None])
    async with stream.consume(["ids", "other"], layout="padded", max_tokens=100, length_field="ids") as batches:
        found = [batch async for batch in batches]
    assert [batch.keys for batch in found] == [["a"], ["b"], ["c", "d", "e"]]
    assert_same([row for batch in found for row in batch["ids"]], [*map(torch.from_numpy, rows), None])
    assert found[2]["ids"].values.shape == (3, 4) and type(found[0]["other"]) is list
    with pytest.raises(streamq.UsageError, match="holds Python values"):
        await anext(stream.consume(["ids"], task="other", max_tokens=100, length_field="other"))


async def test_a_state_dict_of_many_parameters_is_one_value(stream):
    model = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(600)), torch.nn.Linear(512, 512))
    await stream.put("v1", {"weights": (weights := model.state_dict()), "parameters": dict(model.named_parameters())})
    batch = await stream.get(["v1"], copy=False)
    assert_same([batch["weights"], batch["parameters"]], [[weights], [dict(weights)]])
    with pytest.raises(streamq.CapacityError, match="as one dict"):
        await stream.put("v2", weights)
