"""What is put is what is read, in a container that depends only on its kind."""

import asyncio
import fractions
import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import streamq
from streamq import Ragged, SampleNotFound, SchemaError, UsageError
from tests.support import assert_same
from tests.units.strategies import DTYPES, columns, noise

needs_jagged = pytest.mark.skipif(torch.__version__ < (2, 3), reason="jagged tensors came with torch 2.3")


async def through(stream, rows, field="x", **options):
    keys = [f"k{i}" for i in range(len(rows))]
    await asyncio.gather(*(stream.put(key, {field: row}) for key, row in zip(keys, rows, strict=True)))
    return await stream.get(keys, [field], **options)


def assert_column(batch, name, rows):
    column, valid = batch[name], [row is not None for row in rows]
    assert batch.valid(name).tolist() == valid
    if isinstance(column, torch.Tensor):
        column = [row if has else None for row, has in zip(column, valid, strict=True)]
    assert_same(list(column), rows)


def test_any_table_round_trips_however_it_is_written_and_read(no_leaks):
    names, slot = itertools.count(), torch.empty(1 << 16, dtype=torch.uint8)

    @settings(max_examples=100)
    @given(st.integers(1, 5), st.data())
    def check(rows, data):
        stream, keys = sq.stream(f"any-{next(names)}"), [f"k{i}" for i in range(rows)]
        table = {name: data.draw(columns(rows)) for name in "ab"}
        for name, column in table.items():
            cut = data.draw(st.integers(0, rows))
            stream.put_many(keys[:cut], {name: column[:cut]})
            for key, row in zip(keys[cut:], column[cut:], strict=True):
                stream.submit(key, {name: row})
        stream.flush()
        order = data.draw(st.permutations(range(rows)) | st.lists(st.integers(0, rows - 1)))
        for options in ({}, {"copy": False}, {"into": slot}):
            batch = stream.get([keys[i] for i in order], ["a", "b"], **options)
            for name, column in table.items():
                assert_column(batch, name, [column[i] for i in order])

    with streamq.sync.start(memory="16MiB") as sq:
        check()


@needs_jagged
async def test_the_container_does_not_depend_on_the_lengths(stream):
    for lengths in ([3, 3], [3, 4], [5], [0], [1, 1]):
        rows = [torch.arange(length) for length in lengths]
        column = (await through(stream, rows))["x"]
        assert type(column) is Ragged and column.nested().is_nested
        assert_same(column.values, torch.cat(rows))
        assert_same(column.offsets, torch.tensor([0, *itertools.accumulate(lengths)]))


@pytest.mark.parametrize("copy", [True, False])
@pytest.mark.parametrize(
    ("shapes", "dims"),
    [([(4, 7), (4, 7)], [0, 1]), ([(4, 7), (4, 9)], [1]), ([(5, 8), (3, 8)], [0]), ([(2, 3), (4, 5)], [])],
)
@needs_jagged
async def test_rows_keep_their_shapes(stream, shapes, dims, copy):
    rows = [torch.rand(shape) for shape in shapes]
    column = (await through(stream, rows, copy=copy))["x"]
    assert_same(list(column), rows)
    for dim in (0, 1):
        if dim in dims:
            assert_same(list(column.nested(dim).unbind()), rows)
        else:
            with pytest.raises(UsageError, match="padded"):
                column.nested(dim)
    expected = torch.full((2, *map(max, *shapes)), -1.0)
    for target, row in zip(expected, rows, strict=True):
        target[: row.shape[0], : row.shape[1]] = row
    assert_same(column.padded(-1), expected)


async def test_scalar_one_and_empty_shapes_stay_distinct(stream):
    await stream.put("k", {"scalar": torch.ones(()), "one": torch.ones(1), "empty": torch.ones(0)})
    batch = await stream.get(["k"])
    assert_same(batch["scalar"], torch.ones(1))
    assert (batch["one"].shapes, batch["empty"].shapes) == ([(1,)], [(0,)])
    with pytest.raises(SchemaError, match="'scalar'"):
        await stream.put("k", {"scalar": torch.ones(1)})


async def test_every_dtype_is_exact_and_none_has_a_filler(stream):
    for dtype in DTYPES:
        ragged, scalars = [noise((3, 2), dtype).T, None, noise((5,), dtype)], [noise((), dtype), None]
        assert_column(await through(stream, ragged, f"r{dtype}"), f"r{dtype}", ragged)
        batch = await through(stream, scalars, f"s{dtype}")
        assert_column(batch, f"s{dtype}", scalars)
        filler = batch[f"s{dtype}"][1].item()
        assert math.isnan(filler) if dtype.is_floating_point else filler == 0


async def test_unusual_tensors_arrive_exact_and_detached(stream):
    z = torch.randn(4, dtype=torch.complex64)
    with torch.inference_mode():
        inferred = torch.rand(3)
    values = {
        "leaf": torch.rand(3, requires_grad=True),
        "graph": torch.rand(2, 3, requires_grad=True).exp(),
        "parameter": torch.nn.Parameter(torch.rand(3)),
        "strided": torch.arange(10)[1::3],
        "expanded": torch.ones(1).expand(1000),
        "channels_last": torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last),
        "conjugate": z.conj(),
        "negative": z.conj().imag,
        "inferred": inferred,
    }
    with torch.autocast("cpu"), torch.device("meta"):
        await stream.put("k", {**values, "nested": values})
        batch = await stream.get(["k"])
        got = {name: batch[name][0] for name in batch.fields}
    assert_same(got, {**values, "nested": values})


async def test_none_is_a_value_and_fixes_no_kind(stream):
    await stream.put("none", {"x": None})
    await stream.put("unwritten", {"y": 1})
    assert (await stream.get(["none"]))["x"] == [None]
    await stream.put("some", {"x": torch.ones(2)})
    batch = await stream.get(["none", "some"])
    assert_column(batch, "x", [None, torch.ones(2)])
    assert batch["x"].padded().tolist() == [[0, 0], [1, 1]]
    with pytest.raises(SampleNotFound, match=r"'unwritten'.*'x'"):
        await stream.get(["unwritten"], ["x"])


async def test_nothing_is_cast(stream):
    await stream.put("a", {"x": torch.ones(1)})
    for value in (torch.tensor([2**40 + 1]), torch.tensor(1.0), 1.0, np.ones(1, np.float32)):
        with pytest.raises(SchemaError, match=rf"'x' of stream '{stream.name}'.*float32"):
            await stream.put("b", {"fresh": "text", "x": value})
    with pytest.raises(SampleNotFound):
        await stream.get(["b"])
    await stream.put("b", {"fresh": torch.ones(1)})  # the refused writes fixed no kind


@pytest.mark.filterwarnings("ignore")
@needs_jagged
async def test_unsupported_values_are_refused(stream):
    rows = [torch.ones(1), torch.ones(2)]
    for value in (
        object(),
        [{"deep": object()}],
        torch.eye(2).to_sparse(),
        torch.empty(2, device="meta"),
        torch.nested.nested_tensor(rows),
        torch.nested.nested_tensor(rows, layout=torch.jagged),
        torch.empty(2, dtype=torch.bits8),
    ):
        with pytest.raises(SchemaError, match=r"'k'.*'x'"):
            await stream.put("k", {"x": value})
    await stream.put("k", {"x": 1})


async def test_only_a_client_that_allows_it_unpickles(stream, shared_address):
    async with streamq.connect(shared_address, allow_pickle=True) as trusting:
        batch = await through(await trusting.stream(stream.name), [fractions.Fraction(1, 3)])
        assert batch["x"] == [fractions.Fraction(1, 3)]
    with pytest.raises(SchemaError, match=r"'x'.*allow_pickle"):
        (await stream.get(["k0"]))["x"]


@needs_jagged
async def test_put_many_takes_every_kind_of_column(stream):
    rows, cube = [torch.rand(2), torch.rand(3)], torch.rand(2, 3, 4)
    given = {
        "cube": cube,
        "scalars": torch.arange(2),
        "list": rows,
        "jagged": torch.nested.nested_tensor(rows, layout=torch.jagged),
        "ragged": (await through(stream, rows))["x"],
        "numpy": np.eye(2),
        "tuple": ("a", None),
    }
    await stream.put_many(["a", "b"], given, tags=[{"t": 1}, None], version=[3, None])
    batch = await stream.get(["a", "b"])
    for name, column in given.items():
        assert_column(batch, name, rows if name == "jagged" else list(column))
    assert (batch.tags, batch.versions) == ([{"t": 1}, {}], [3, None])


async def test_a_tensordict_goes_out_and_comes_back(stream):
    pytest.importorskip("tensordict")
    table = {"r": [torch.rand(2, 3), torch.rand(4, 3)], "s": list(torch.arange(2)), "o": ["a", [1, 2]]}
    await stream.put_many(["a", "b"], table)
    tensordict = (await stream.get(["a", "b"])).to_tensordict()
    assert tensordict.batch_size == (2,) and tensordict["r"].is_nested
    await stream.put_many(["c", "d"], tensordict)
    batch = await stream.get(["c", "d"])
    for name, rows in table.items():
        assert_column(batch, name, rows)


@pytest.mark.parametrize("wrap", [lambda tensor: tensor, lambda tensor: {"nested": tensor}])
@pytest.mark.parametrize("offset", [0, 100])
async def test_a_tensor_whose_storage_was_freed_is_refused(stream, wrap, offset):
    freed = torch.ones(1000 + offset)[offset:]
    freed.untyped_storage().resize_(0)
    with pytest.raises(streamq.SchemaError, match="storage has been freed"):
        await stream.put("k", {"x": wrap(freed)})
    with pytest.raises(streamq.SchemaError, match="storage has been freed"):
        await stream.put_many(map(str, range(1000)), {"x": freed})
    with pytest.raises(streamq.SchemaError, match="storage has been freed"):
        await stream.put_many(["a", "b"], {"x": [wrap(torch.ones(3)), wrap(freed)]})


async def test_a_freed_tensor_is_refused_before_it_is_merged_converted_or_flattened(client, stream):
    freed = torch.ones(10, 10)
    ranks = freed.T, freed[1], freed[1, 1]
    freed.untyped_storage().resize_(0)
    typed = await client.stream("freed", schema={"x": torch.float64})
    for call in stream.append, typed.put:
        with pytest.raises(streamq.SchemaError, match="storage has been freed"):
            await call("k", {"x": freed})
    for row in ranks:
        with pytest.raises(streamq.SchemaError, match="storage has been freed"):
            await stream.put_many(["a", "b"], {"x": [row, row]})
    await client.delete_stream("freed")
