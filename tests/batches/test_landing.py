"""Chunks, shared values, groups and empty batches, as they land in host memory."""

import pickle
from concurrent.futures import Future

import numpy as np
import pytest
import torch

import streamq
from streamq import SchemaError, UsageError
from tests.batches.plans import land
from tests.support import assert_same

WAYS = [{}, {"copy": False}, {"into": torch.empty(1 << 16, dtype=torch.uint8)}, {"layout": "padded"}]
WAYS += [{"layout": "packed"}]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("rest", [(), (2, 3)])
async def test_tensor_chunks_are_joined_among_plain_rows(stream, way, rest):
    v = [*(torch.rand(n, *rest) for n in (2, 3, 0, 1)), None]
    batch = await land(stream, v, [1, [3, 2, 0, 1], 4, [0], [], [4, 3], 3], unsealed={3, 4}, **way)
    assert_same(list(batch["x"]), [v[1], torch.cat([v[3], v[0], v[1]]), None, v[0], None, v[3], v[3]])
    assert batch.chunks("x")[:3] == [[(0, 3, 9)], [(0, 1, 3), (1, 0, 2), (1, 2, 0), (3, 3, 1)], [(0, 0, 9)]]
    assert batch.sealed("x") == [True, True, True, False, False, True, True]
    assert batch.valid("x").tolist() == [True, True, False, True, False, True, True]
    if "layout" not in way:
        assert batch["x"].offsets.tolist() == [n * v[3].numel() for n in (0, 3, 9, 9, 11, 11, 12, 13)]


@pytest.mark.parametrize("make", [list, tuple, bytes, bytearray, np.array, lambda items: "".join(map(chr, items))])
async def test_other_chunks_are_joined(stream, make):
    batch = await land(stream, [make([1, 2]), make([3]), make([4, 5]), 7], [[2, 0, 1], 3, 0])
    assert_same(batch["x"], [make([4, 5, 1, 2, 3]), 7, make([1, 2])])
    assert batch.chunks("x") == [[(0, 2, 2), (2, 2, 0), (4, 1, 1)], [(0, 1, 9)], [(0, 2, 9)]]


@pytest.mark.parametrize(
    ("values", "says"),
    [
        ([torch.ones(2, 3), torch.ones(2, 4)], "shapes"),
        ([[1], "a"], "a list and another a str"),
        ([{"a": 1}, {"b": 2}], "no first dimension"),
        ([np.ones(1), np.ones(1, int)], "nothing is cast"),
        ([np.ones((1, 2)), np.ones((1, 3))], "dimension"),
    ],
)
async def test_chunks_that_do_not_fit_name_their_sample(stream, values, says):
    with pytest.raises(SchemaError, match=says) as caught:
        (await land(stream, values, [0, [0, 1]]))["x"]
    assert caught.value.keys == ["k1"] and "'x'" in str(caught.value)


@pytest.mark.parametrize("way", WAYS)
async def test_shared_tensors(stream, way):
    v = [torch.rand(40, 3), None, torch.rand(0, 3), torch.rand(20, 3)]
    batch = await land(stream, v, [3, 0, 3, 1, 2, [3, 0], 0, 1, 2], shared=True, **way)
    distinct = [v[3], v[0], None, v[2], torch.cat([v[3], v[0]])]
    values, index = batch.shared("x")
    assert index == [0, 1, 0, 2, 3, 4, 1, 2, 3] and type(values) is streamq.Ragged
    assert_same(list(values), distinct)
    column, rows = batch["x"], [distinct[i] for i in index]
    for same in (column, column.to("cpu"), pickle.loads(pickle.dumps(column))):
        assert_same(list(same), rows)
    if "layout" not in way:
        assert isinstance(column, streamq.Ragged) and column[0].data_ptr() == column[2].data_ptr()
        assert_same(column.values, torch.cat([row.flatten() for row in rows if row is not None]))
        assert column.offsets.tolist() == [0, 60, 180, 240, 240, 240, 420, 540, 540, 540]


@pytest.mark.parametrize("layout", ["ragged", "padded"])
async def test_a_shared_value_moves_once_and_needs_room_once_unless_it_is_padded(stream, layout):
    v = [torch.rand(1 << 16), torch.rand(1 << 16)]
    slot = torch.empty((513 << 10) if layout == "ragged" else (6 << 20), dtype=torch.uint8)
    batch = await land(stream, v, [0, 1] * 8, shared=True, into=slot, layout=layout)
    mask_bytes = 16 << 16 if layout == "padded" else 0
    assert batch.paths[0].nbytes - mask_bytes < 513 << 10
    assert_same(list(batch["x"]), v * 8)


@pytest.mark.parametrize("values", [[{"a": [1]}, "b"], [torch.tensor(1.0), torch.tensor(2.0)]])
async def test_other_shared_values(stream, values):
    batch = await land(stream, values, [1, 0, 1], shared=True)
    assert_same(list(batch["x"]), [values[1], values[0], values[1]])
    assert_same(list(batch.shared("x").values), values[::-1])
    assert batch.shared("x").rows == [0, 1, 0]
    assert (await land(stream, values, [0, 1])).shared("x").rows == [0, 1]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("value", [torch.ones(2), torch.tensor(1), "a"])
async def test_an_empty_batch_has_empty_columns(stream, way, value):
    batch = await land(stream, [value], [], group_by="uid", step=4, **way)
    assert (len(batch), len(batch["x"]), batch.step, batch.groups) == (0, 0, 4, {})
    assert batch.chunks("x") == batch.sealed("x") == batch.shared("x").rows == []
    assert batch.to_tensordict().batch_size == (0,)


class Lease:
    slot, seen = None, True

    def __init__(self):
        self.rejected = []

    def reject(self, keys):
        self.rejected.append(keys)
        (done := Future()).set_result(None)
        return done


async def test_groups_and_their_rejection(stream):
    tags, lease = [{"uid": uid} for uid in ("a", 2, "a", [1, 2])], Lease()
    batch = await land(stream, [0], [0] * 4, tags=tags, group_by="uid", lease=lease)
    assert batch.groups == {"a": [0, 2], 2: [1], (1, 2): [3]}
    with pytest.raises(UsageError, match="no group 'b'"):
        await batch.reject("a", "b")
    await batch.reject()
    await batch.reject("a", [1, 2], "a")
    streamq.sync.Batch(batch._contents, lease).reject(2)
    assert lease.rejected == [["k0", "k2", "k3"], ["k1"]]
    with pytest.raises(UsageError, match="group_by="):
        await (await land(stream, [0], [0], lease=lease)).reject("a")
