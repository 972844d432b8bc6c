"""Padded and packed batches, in host memory."""

import pickle

import pytest
import torch

import streamq
from streamq import CapacityError, SchemaError, UsageError
from tests.support import assert_same, task_stats


async def put_rows(stream, **columns):
    """The first two rows share a unit, and each of the others has its own."""
    keys = [f"k{i}" for i in range(len(next(iter(columns.values()))))]
    await stream.put_many(keys[:2], {name: rows[:2] for name, rows in columns.items()})
    for i, key in enumerate(keys[2:], 2):
        await stream.put(key, {name: rows[i] for name, rows in columns.items()})
    await stream.finish()


async def one_batch(stream, fields=("x",), **options):
    async with stream.consume(fields, batch_size=100, timeout=30, **options) as batches:
        return await anext(batches)


ROWS = [torch.tensor([1, 2, 3]), None, torch.tensor([4]), torch.tensor([], dtype=torch.int64)]


@pytest.mark.parametrize(
    ("options", "values"),
    [
        ({}, [[1, 2, 3], [0, 0, 0], [4, 0, 0], [0, 0, 0]]),
        ({"pad_side": "left", "pad_value": -1}, [[1, 2, 3], [-1] * 3, [-1, -1, 4], [-1] * 3]),
        ({"pad_multiple": 2}, [[1, 2, 3, 0], [0] * 4, [4, 0, 0, 0], [0] * 4]),
        ({"pad_to": 5, "pad_side": "left"}, [[0, 0, 1, 2, 3], [0] * 5, [0, 0, 0, 0, 4], [0] * 5]),
    ],
)
async def test_padded(stream, options, values):
    await put_rows(stream, x=ROWS)
    batch = await one_batch(stream, layout="padded", **options)
    column = batch["x"]
    assert type(column) is streamq.Padded
    assert_same(column.values, torch.tensor(values))
    assert_same(column.mask, torch.tensor(values) > 0)
    assert_same(column.lengths, torch.tensor([3, 0, 1, 0]))
    assert_same(list(column), ROWS)
    assert_same(list(pickle.loads(pickle.dumps(column)).to("cpu")), ROWS)
    assert batch.valid("x").tolist() == [True, False, True, True]
    pytest.importorskip("tensordict")
    assert_same(batch.to_tensordict()["x"], column.values)


@pytest.mark.parametrize(("options", "tail"), [({}, 0), ({"pad_multiple": 3}, 2), ({"pad_to": 100_000}, 99_996)])
async def test_packed(stream, options, tail):
    await put_rows(stream, x=ROWS)
    column = (await one_batch(stream, layout="packed", pad_value=9, **options))["x"]
    assert type(column) is streamq.Packed and column.max_seqlen == 3
    assert_same(column.values, torch.tensor([1, 2, 3, 4] + [9] * tail))
    assert_same(column.cu_seqlens, torch.tensor([0, 3, 3, 4, 4], dtype=torch.int32))
    assert_same(list(column), ROWS)


@pytest.mark.parametrize("seq_dim", [0, 1, -1])
@pytest.mark.parametrize("layout", ["padded", "packed"])
async def test_rows_of_higher_rank(stream, layout, seq_dim):
    rows = [torch.rand(n, 2, 3).bfloat16().movedim(0, seq_dim) for n in (2, 0, 5, 1)]
    await put_rows(stream, x=rows)
    batch = await one_batch(stream, layout=layout, seq_dim=seq_dim, pad_value=float("-inf"), pad_to=8)
    assert_same(list(batch["x"]), rows)
    if layout == "packed":
        assert_same(batch["x"].values, torch.cat(rows, seq_dim))
        pytest.importorskip("tensordict")
        assert_same(list(batch.to_tensordict({"x": seq_dim})["x"].unbind()), rows)
    else:
        values = batch["x"].values.movedim(seq_dim % 3 + 1, 1)
        assert values.shape == (4, 8, 2, 3) and (values[~batch["x"].mask] == float("-inf")).all()


async def test_each_field_has_its_own_options_and_all_of_it_is_in_the_slot(client, stream):
    rows = [torch.arange(1, n) for n in (3, 2, 4)]
    await put_rows(stream, prompt=rows, answer=rows, flat=rows, free=rows, score=torch.ones(3), text=["a", "b", "c"])
    slot = torch.full((4096,), 255, dtype=torch.uint8)
    async with stream.consume(
        ["prompt", "answer", "flat", "free", "score", "text"],
        batch_size=3,
        into=client.register_buffers([slot]),
        layout={"prompt": "padded", "answer": "padded", "flat": "packed"},
        pad_side={"prompt": "left"},
        pad_to={"answer": 4},
        pad_value={"answer": -100},
    ) as batches:
        batch = await anext(batches)
        prompt, answer, flat = batch["prompt"], batch["answer"], batch["flat"]
        assert prompt.values.tolist() == [[0, 1, 2], [0, 0, 1], [1, 2, 3]]
        assert answer.values[1].tolist() == [1, -100, -100, -100]
        assert_same(list(batch["free"]), rows)
        assert type(batch["free"]) is streamq.Ragged and batch["text"] == ["a", "b", "c"]
        for tensor in (prompt.values, prompt.mask, prompt.lengths, answer.mask, flat.values, flat.cu_seqlens):
            assert 0 <= tensor.data_ptr() - slot.data_ptr() < 4096 and tensor.is_contiguous()


async def test_one_layout_for_all_leaves_other_kinds_of_field_alone(stream):
    await put_rows(stream, x=ROWS, score=torch.ones(4), text=list("abcd"))
    batch = await one_batch(stream, ["x", "score", "text"], layout="padded")
    assert batch["score"].shape == (4,) and batch["text"] == list("abcd")


@pytest.mark.parametrize(
    ("rows", "options", "error", "says"),
    [
        (ROWS, {"layout": "padded", "pad_to": 2}, CapacityError, "'k0' is up to 3 long, over pad_to=2"),
        (ROWS, {"layout": "packed", "pad_to": 3}, CapacityError, "4 long when packed"),
        (ROWS, {"layout": "padded", "pad_value": 0.5}, SchemaError, "pad_value=0.5"),
        (ROWS, {"layout": "padded", "pad_value": 1 << 70}, SchemaError, "pad_value"),
        (ROWS, {"layout": "padded", "seq_dim": 1}, SchemaError, "seq_dim=1"),
        ([torch.ones(1).byte()] * 2, {"layout": "padded", "pad_value": -100}, SchemaError, "uint8"),
        ([torch.ones(1).half()] * 2, {"layout": "padded", "pad_value": -1e9}, SchemaError, "float16"),
        ([torch.ones(2, 3), torch.ones(2, 4)], {"layout": "packed"}, SchemaError, "'k0', 'k1' differ"),
        ([[1], [2, 3]], {"layout": {"x": "padded"}}, SchemaError, "does not hold tensors"),
    ],
)
async def test_a_batch_that_cannot_be_laid_out_is_an_error_that_loses_nothing(
    client, stream, rows, options, error, says
):
    await put_rows(stream, x=rows)
    for _ in range(2):
        with pytest.raises(error, match=says):
            await one_batch(stream, max_attempts=1, **options)
    assert_same(list((await one_batch(stream))["x"]), rows)
    assert await task_stats(client, stream, "acked") == len(rows)


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"layout": "dense"}, "layout must be"),
        ({"layout": {"y": "padded"}}, "names the field 'y'"),
        ({"layout": "padded", "copy": False}, "copy=False"),
        ({"layout": "padded", "pad_to": 0}, "pad_to must be"),
        ({"layout": "padded", "pad_value": "0"}, "pad_value must be"),
        ({"layout": "padded", "pad_to": 10, "pad_multiple": 4}, "no multiple"),
        ({"layout": "packed", "pad_side": "left"}, "after its last row"),
        ({"pad_to": 8}, "does nothing to 'x'"),
    ],
)
async def test_bad_layouts_are_refused_at_once(stream, options, says):
    with pytest.raises(UsageError, match=says):
        stream.consume(["x"], batch_size=1, **options)
