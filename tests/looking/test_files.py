"""`export` and `import_from`, and batches as other libraries' tables."""

import asyncio
import datetime
import json
import threading
import uuid
from collections import OrderedDict
from fractions import Fraction

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from tensordict import NonTensorStack, TensorDict

import streamq
import streamq.sync
from streamq.cli.probe import named
from streamq.client.archive import exports
from streamq.client.archive.calls import scanner_for
from streamq.compat import transfer_queue as tq
from streamq.protocol.jobs import TAG_MARK
from streamq.units.values import ValueCodec
from tests.durability.server import server  # noqa: F401
from tests.support import assert_same, drain, eventually, fill, payload, until_equal, used_bytes

DTYPES = [torch.bool, torch.uint8, torch.int16, torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.complex64]
VALUES = [
    None, True, 7, 0.5, float("nan"), 1 << 70, 1j, "text", "\udc80", b"\0", bytearray(b"b"), [], {}, (1, 2), {3},
    [1, 2.5, None], [[1], [], [2, 3]], {"a": 1}, {"b": "x", "a": None}, {1: 2}, {"A": 1, "a": 2}, OrderedDict(z=1),
    np.float32(1.5), np.array(2), np.arange(6, dtype=np.int16).reshape(2, 3), np.zeros((0, 2)), np.array(["a", "b"]),
    np.array([1, "a"], object), np.ones(2, ">i4"), np.datetime64("2024-01-02"), torch.Size([2]),
    {"image": {"pixels": torch.ones(2, 3, dtype=torch.bfloat16)}, "turns": [{"role": "user", "n": 1}]},
    [torch.arange(2), torch.ones(1, 2)], [torch.tensor(1j)],
]  # fmt: skip


@pytest.fixture
async def other(client):
    return await client.stream(uuid.uuid4().hex)


async def contents(stream):
    """Everything about each sample, in order."""
    found = []
    for key in (await stream.list_tags()).tags:
        batch = await stream.get([key])
        fields = {name: (batch[name][0] if batch.valid(name)[0] else None) for name in sorted(batch.fields)}
        chunks = {name: (list(map(tuple, batch.chunks(name)[0])), batch.sealed(name)) for name in fields}
        found.append((key, batch.tags[0], batch.versions[0], fields, chunks))
    return found


@pytest.mark.parametrize("rows_at_a_time", [1, 1000])
async def test_every_value_comes_back_exactly(stream, other, tmp_path, monkeypatch, rows_at_a_time):
    """One row at a time, the file's schema has to widen again and again."""
    monkeypatch.setattr("streamq.client.archive.calls._PAGE_SAMPLES", rows_at_a_time)
    monkeypatch.setattr(exports, "_GROUP_ROWS", rows_at_a_time)
    for row, shape in enumerate([(2, 3), (0, 4), (1, 0), None]):
        tensors = {str(dtype): shape and (4 * torch.rand(shape)).to(dtype) for dtype in DTYPES}
        scalars = {f"0-d {dtype}": shape and torch.tensor(row).to(dtype) for dtype in DTYPES[::3]}
        ranks = {"rank": torch.ones((2,) * (row + 1)), "key": row, "tags": [row], "_streamq": "mine"}
        await stream.put(f"t{row}", tensors | scalars | ranks, tags={"uid": row or "zero", f"only{row % 2}": [b"x"]})
    await stream.put("alone", {f"v{at}": value for at, value in enumerate(VALUES)}, version=-1)
    await stream.put("shifted", {f"v{at}": value for at, value in enumerate(VALUES[1:])}, version=1 << 62)
    await stream.put_many([f"m{at}" for at in range(len(VALUES))], {"mixed": VALUES, "in": [[v] for v in VALUES]})
    await stream.put("bare", {}, tags={"a": None})
    for version, ids in enumerate([[1, 1], [5, 5], [7]]):
        await stream.append("episode", {"ids": torch.tensor(ids), "said": "ab"}, version=version)
    await stream.seal("episode", ["ids"])
    count = await stream.export(tmp_path / "all.parquet")
    assert await other.import_from(tmp_path / "all.parquet") == count == len(VALUES) + 8
    assert_same(await contents(other), await contents(stream))
    assert [path.name for path in tmp_path.iterdir()] == ["all.parquet"]


async def test_a_tensordict_does_not_come_back_as_a_dict(stream, other, tmp_path):
    await stream.put("k", {"x": TensorDict({"a": torch.ones(2)}, [2])})
    await stream.export(tmp_path / "x.parquet")
    await other.import_from(tmp_path / "x.parquet")
    [found] = (await other.get(["k"]))["x"]
    assert (type(found), found.batch_size, found["a"].tolist()) == (TensorDict, (2,), [1, 1])


async def test_other_readers_see_plain_columns(stream, tmp_path):
    columns = {"ids": [torch.arange(2), torch.arange(3)], "reward": [0, 0.5], "info": [{"ok": True}, {"ok": False}]}
    await stream.put_many(["a", "b"], columns | {"lp": torch.ones(2, 1, 2).bfloat16()}, tags={"uid": "p"}, version=3)
    await stream.put("c", {"reward": 1.0}, tags={"uid": "q"})
    seen = []
    where, progress = lambda tags: tags["uid"] == "p", lambda *counts: seen.append(counts)
    assert await stream.export(tmp_path / "f.parquet", where=where, progress=progress) == 2 and seen[-1] == (2, 2)
    batch = await stream.get(["a", "b"])
    for frame in pd.read_parquet(tmp_path / "f.parquet"), batch.to_arrow().to_pandas(), batch.to_pandas():
        assert list(frame)[:7] == ["key", "version", "tags", "ids", "reward", "info", "lp"]
        assert (list(frame.key), list(frame.version), list(frame.reward)) == (["a", "b"], [3, 3], [0, 0.5])
        assert (frame.tags[0], frame["info"][1], list(frame.ids[1])) == ({"uid": "p"}, {"ok": False}, [0, 1, 2])
        assert frame.reward.dtype == float and frame.lp[0][0].tolist() == [1, 1]


async def test_a_batch_shows_itself_as_a_table_in_which_text_stays_text(stream):
    hostile = "<script>alert(1)</script>\x1b[2J\n"
    await stream.put_many([f"k{i}" for i in range(30)], {hostile: [hostile] * 30, "ids": torch.ones(30, 500).int()})
    async with stream.consume([hostile, "ids"], batch_size=30) as batches:
        async for batch in batches:
            text, page = str(batch), batch._repr_html_()
            break
    assert "int32[500] 1 1 1" in text and "\x1b" not in text and len(text.splitlines()) == 22
    assert "<script" not in page and "&lt;script&gt;alert(1)" in page and page.count("<tr>") == 21
    assert len(await stream.get(batch.keys)) == 30  # printing it did not count as training on it


async def test_a_pickle_is_exported_unopened_and_imported_only_on_request(client, stream, other, tmp_path):
    async with streamq.connect(client.address, allow_pickle=True) as trusting:
        value = {"third": Fraction(1, 3), "big": torch.rand(100_000)}
        await (await trusting.stream(stream.name)).put_many(["a", "b"], {"x": [1, value]})
        await stream.export(tmp_path / "field.parquet")
        await stream.put("a", {}, tags={"t": TAG_MARK + ValueCodec(True).encode(Fraction(1))})
        await stream.export(tmp_path / "tag.parquet", [])
        target = await trusting.stream(other.name)
        for file in "field.parquet", "tag.parquet":
            with pytest.raises(streamq.SchemaError, match="allow_pickle"):
                await target.import_from(tmp_path / file)
        await target.import_from(tmp_path / "field.parquet", allow_pickle=True)
        assert_same((await target.get(["a", "b"]))["x"], [1, value])


async def test_a_recording_has_each_sample_once_though_the_engine_is_full_and_it_replays(start, tmp_path, monkeypatch):
    monkeypatch.setattr(exports, "_FILE_AGE_S", 0)
    sq = await start(memory="1MiB")
    stream, begun = await sq.stream("s", tasks=["default"]), asyncio.Event()
    recording = asyncio.ensure_future(stream.export(tmp_path, follow=True, progress=lambda *_: begun.set()))
    await begun.wait()
    await stream.mark_failed("bad", "timed out")
    await eventually(lambda: list(tmp_path.glob("*.parquet")))
    draining = asyncio.ensure_future(drain(stream))
    keys = await fill(stream, 40, 60_000)
    await stream.finish()
    assert await draining == keys and await recording == 41
    frame = pd.read_parquet(tmp_path)
    assert list(frame.key) == ["bad", *keys] and list(frame.dropped) == [True] + [False] * 40
    assert frame.x[40].tolist() == payload("k39", 60_000).tolist()
    replay = await sq.stream("replay", tasks=["default"])
    draining = asyncio.ensure_future(drain(replay))
    await replay.import_from(tmp_path)
    await replay.finish()
    assert await draining == keys and (await replay.list_drops()).drops[0].detail == "timed out"


async def test_a_recording_misses_nothing_that_is_acknowledged_around_a_restart(server, tmp_path):  # noqa: F811
    def progress(*_):
        """The recorder is held here, with its loop, from before the first batch until after the last."""
        begun.set()
        assert go_on.wait(120)

    def record():
        with streamq.sync.connect(server.address) as sq:
            return sq.stream("s").export(tmp_path / "run", follow=True, progress=progress)

    begun, go_on = threading.Event(), threading.Event()
    async with streamq.connect(server.address) as sq:
        keys = await fill(stream := await sq.stream("s", tasks=["default"], durable=True), 8)
        await stream.finish()
        recording = asyncio.ensure_future(asyncio.to_thread(record))
        try:
            await eventually(begun.is_set)
            for restarts in 2, 0:  # the second start reads the first one's image
                async with stream.consume(["x"], batch_size=4, ack="manual", prefetch=0) as batches:
                    await (await anext(batches)).ack()
                for _ in range(restarts):
                    await server.restart()
        finally:
            go_on.set()
        assert await recording == 8 and list(pd.read_parquet(tmp_path / "run").key) == keys
        await until_equal(lambda: used_bytes(sq), 0)
        assert not (await stream.list_tags()).tags


async def test_a_recording_takes_what_is_deleted_and_at_the_end_what_is_left(client, tmp_path):
    stream, stop, begun = await client.stream(uuid.uuid4().hex, keep=True), threading.Event(), asyncio.Event()
    await stream.put_many(list("abcd"), {"x": [1, 2, 3, 4]})
    options = {"follow": True, "stop": stop, "progress": lambda *_: begun.set()}
    recording = asyncio.ensure_future(stream.export(tmp_path, **options))
    await begun.wait()
    async with stream.consume(["x"], batch_size=2, prefetch=0) as batches:
        await (await anext(batches)).ack()
    await stream.put("c", {"late": 5})
    await stream.delete(["c", "a"])
    stop.set()
    assert await recording == 4
    frame = pd.read_parquet(tmp_path)
    assert list(frame.key) == list("abcd") and frame.late[2] == 5


async def test_the_samples_of_a_reused_key_are_imported_apart(stream, other, tmp_path):
    for step in range(3):
        await stream.put("k", {"step": step}, version=step)
        await stream.export(tmp_path / f"{step}.parquet")
        await stream.delete(["k"])
    assert await other.import_from(tmp_path) == 3
    batch = await other.get(["k", "k~2", "k~3"])
    assert batch["step"] == batch.versions == [0, 1, 2]


async def test_foreign_files(client, stream, other, tmp_path):
    for step in 10, 9:  # as veRL dumps them
        row = {"input": "1+1 ", "output": "二", "gts": None, "score": float("nan"), "step": step, "ids": [1, 2]}
        text = "\r\n".join([json.dumps(row, ensure_ascii=False)] * 2 + [""] * 2)
        (tmp_path / f"{step}.jsonl").write_text(text, "utf-8-sig")
    await client.stream(stream.name, schema={"ids": torch.int32})
    assert await stream.import_from(tmp_path, version="step", tags=["input"]) == 4
    [batch] = [batch async for batch in stream.scan()]
    assert batch.versions == [9, 9, 10, 10] and batch.tags[0] == {"input": "1+1 "} and batch["output"][0] == "二"
    assert batch["ids"].dtype == torch.int32 and batch["gts"] == [None] * 4
    columns = {
        "key": [5, 6],
        "ids": pa.array([[1, 2], None], pa.large_list(pa.int16())),
        "gaps": [[1], [None]],
        "pairs": pa.array([[1, 2], [3, 4]], pa.list_(pa.int32(), 2)),
        "image": pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(12).reshape(2, 2, 3)),
        "prompt": [[{"role": "user", "at": datetime.date(2024, 1, 2)}], []],
    }
    pq.write_table(pa.table(columns), tmp_path / "data", row_group_size=1)
    await other.import_from(tmp_path / "data")
    batch = await other.get(["5", "6"])
    assert_same(list(batch["ids"]), [torch.tensor([1, 2], dtype=torch.int16), None])
    assert_same(list(batch["image"]), list(torch.arange(12).view(2, 2, 3)))
    assert batch["pairs"].dtype == torch.int32 and batch["pairs"][1].tolist() == [3, 4]
    assert (batch["gaps"], batch["prompt"]) == ([[1], [None]], [[{"role": "user", "at": "2024-01-02"}], []])


async def test_an_export_that_pandas_has_filtered_keeps_its_keys_tags_and_drops(stream, other, tmp_path, caplog):
    await stream.put_many(list("abc"), {"reward": [0.0, 1.0, 2.0]}, tags={"uid": "p"}, version=3)
    await stream.mark_failed("c", "timed out")
    await stream.export(tmp_path / "all.parquet", ["reward", "rewrad"])
    assert "no exported sample has a value of 'rewrad'" in caplog.text
    pd.read_parquet(tmp_path / "all.parquet").query("reward > 0").to_parquet(tmp_path / "some.parquet")
    assert await other.import_from(tmp_path / "some.parquet", skip_dropped=True) == 1 and "rewritten" in caplog.text
    batch = await other.get(["b"])
    assert (batch.tags, batch.versions, batch["reward"], "dropped" in batch) == ([{"uid": "p"}], [3], [1], False)


async def test_a_bad_file_or_path_is_named_with_its_fault(stream, tmp_path):
    faults = {
        b'{"a": 1}\n{"a": ': "line 2 is not JSON",
        b'[{"a": 1}]': "line 1 is not an object",
        b'{"key": "a"}\n{"key": "a"}': "'a' comes twice",
        '{"a": 1}'.encode("utf-16"): "UTF-8",
        b"PAR1 and no more": "Parquet",
    }
    for data, fault in faults.items():
        (tmp_path / "bad").write_bytes(data)
        with pytest.raises(streamq.StreamqError, match=f"cannot import .*bad.*{fault}"):
            await stream.import_from(tmp_path / "bad")
    for path in tmp_path, tmp_path / "no" / "f.parquet":
        with pytest.raises(streamq.StorageError, match="folder"):
            await stream.export(path)
    with pytest.raises(streamq.UsageError, match="is Parquet"):
        await stream.export(tmp_path / "f.jsonl")
    assert await stream.export(tmp_path / "empty") == await stream.import_from(tmp_path / "empty") == 0


def test_a_partition_of_the_drop_in_is_replayed_as_it_was(shared_address, tmp_path):
    part, rows = uuid.uuid4().hex, [torch.arange(3), torch.arange(5)]
    fields = {"ids": torch.nested.as_nested_tensor(rows, layout=torch.jagged), "score": torch.rand(2)}
    fields |= {"chat": NonTensorStack([{"role": "user"}], []), "image": TensorDict({"pixels": torch.rand(2, 3)}, [2])}
    tags = [{"status": "success", "len": np.int64(3)}, {"span": (1, 2)}]

    def read():
        got = tq.kv_batch_get(["a", "b"], part)
        return tq.kv_list(part), {name: list(got.get(name)) for name in ("ids", "score")}, got["chat"], got["image"]

    tq.init({"backend": {"StreamQ": {"address": shared_address}}})
    try:
        tq.kv_batch_put(["a", "b"], part, TensorDict(fields, [2]), tags)
        with streamq.sync.connect(shared_address) as sq:
            stream, before = sq.stream(named(part, sq.streams(), required=True)), read()
            stream.export(tmp_path / "part.parquet")
            tq.kv_clear(["a", "b"], part)
            stream.import_from(tmp_path / "part.parquet")
        assert repr(read()) == repr(before)
    finally:
        tq.close()


async def test_an_import_says_that_it_brings_dropped_samples_back(sq, stream, other, tmp_path, caplog):
    source = await sq.stream(f"{stream.name}-source", tasks=["train"], keep_last=2)
    await source.put_many(["kept", "filtered"], {"mm": [{"n": 0}, {"n": 1}]})
    await source.drop(["filtered"])
    with pytest.raises(streamq.SchemaError, match="take a path into a dict"):
        await source.export(tmp_path / "a.parquet", [("mm", "n")])
    await source.export(tmp_path / "a.parquet")
    await sq.delete_stream(source.name)
    assert await stream.import_from(tmp_path / "a.parquet", skip_dropped=True) == 1 and not caplog.text
    assert await other.import_from(tmp_path / "a.parquet") == 2 and "1 of the imported samples" in caplog.text


async def test_a_put_that_waits_for_a_recorder_names_it(start):
    stream = await (await start(memory="1MiB")).stream("s")
    await stream.put("a", {"x": torch.rand(150_000)})
    await scanner_for(stream._channel, stream._read, None, None, order="leaving").next_page()
    await stream.delete(["a"])
    with pytest.raises(streamq.Timeout, match="a recording of stream 's' is 1 samples behind"):
        await stream.put("b", {"x": torch.rand(150_000)}, timeout=0.05)
