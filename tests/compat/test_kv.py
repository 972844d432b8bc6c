"""The key-value functions and the client, with no TransferQueue installed."""

import asyncio
import copy
import enum
import functools
import gc
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import numpy as np
import pytest
import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict

import streamq
from streamq.compat import containers
from tests.support import assert_same


def put_rows(tq, part, name, rows):
    keys = [f"k{row}" for row in range(len(rows))]
    for key, row in zip(keys, rows, strict=True):
        tq.kv_put(key, part, {name: row})
    return keys


def column(tq, part, name, rows):
    return tq.kv_batch_get(put_rows(tq, part, name, rows), part).get(name)


@pytest.mark.parametrize("lengths", [[3], [2, 2], [1, 4, 0]])
def test_tensor_columns_are_jagged_and_pad_to_their_longest_row(tq, part, lengths):
    rows = [torch.arange(length) for length in lengths]
    got = column(tq, part, "x", rows)
    assert got.layout == torch.jagged and got.offsets().diff().tolist() == lengths
    assert torch.equal(got.values(), torch.cat(rows))
    assert got.to_padded_tensor(-1).shape == (len(rows), max(lengths))
    assert_same(list(pickle.loads(pickle.dumps(got)).unbind()), rows)


@pytest.mark.parametrize(
    "rows",
    [
        [torch.ones(2), None],
        [torch.tensor(1.0), None],
        [torch.ones(2), torch.ones(2, 2)],
        [torch.tensor(1.0), torch.ones(2)],
        [torch.ones(2), "text", None],
        [1, 2**70, (1, 2), {"pixels": torch.ones(2, 3)}, Fraction(1, 3), np.arange(3)],
    ],
)
def test_other_columns_are_stacks_of_the_same_values(tq, part, rows):
    tq.kv_batch_put(
        ["a", "b", "c", "d", "e", "f"][: len(rows)], part, TensorDict({"y": NonTensorStack(*rows)}, len(rows))
    )
    together = tq.kv_batch_get(["a", "b", "c", "d", "e", "f"][: len(rows)], part).get("y")
    for got in (column(tq, part, "x", rows), together):
        assert type(got) is NonTensorStack
        assert_same(got.tolist(), rows)


def test_scalars_stack_and_two_ragged_dimensions_are_strided(tq, part):
    assert_same(column(tq, part, "x", [torch.tensor(1), torch.tensor(2)]), torch.tensor([1, 2]))
    rows = [torch.ones(1, 2), torch.ones(3, 4)]
    got = column(tq, part, "y", rows)
    assert got.is_nested and got.layout == torch.strided
    assert_same(list(got.unbind()), rows)


@pytest.mark.parametrize("lengths", [[5], [5, 5], [4, 4], [3, 6]])
def test_position_ids_are_ragged_in_their_last_dimension_and_routed_experts_in_their_first(tq, part, lengths):
    positions = [torch.arange(4 * length).view(4, length) for length in lengths]
    got = column(tq, part, "position_ids", positions)
    assert got._ragged_idx == 2 and got.offsets().diff().tolist() == lengths
    assert_same(list(got.unbind()), positions)
    tq.kv_batch_put(keys := [f"k{row}" for row in range(len(lengths))], part, TensorDict({"again": got}, len(keys)))
    assert_same(list(tq.kv_batch_get(keys, part)["again"].unbind()), positions)
    experts = column(tq, part, "routed_experts", [torch.ones(length, 2, 3) for length in lengths])
    assert experts._ragged_idx == 1 and experts.offsets().diff().tolist() == lengths


def test_a_put_returns_common_fields_and_merged_tags(tq, part):
    tq.kv_put("a", part, {"z": 1, "only_a": 2}, {"step": 1, "nested": {"x": 1}})
    tq.kv_put("b", part, {"z": 3})
    meta = tq.kv_batch_put(["b", "a"], part, TensorDict({"m": torch.ones(2)}, 2), [{"n": 1}, {"nested": {"y": 2}}])
    assert meta == tq.KVBatchMeta(["b", "a"], [{"n": 1}, {"step": 1, "nested": {"y": 2}}], part, ["m", "z"])
    got = tq.kv_batch_get(["b", "a"], part, ["z", "values", "only_a", "m"])
    assert list(got.keys()) == ["m", "z"] and got["z"] == [3, 1]
    assert list(tq.kv_batch_get_by_meta(meta, "z").keys()) == ["z"]
    assert tq.kv_batch_get(["a", "b"], part, ["values"]).batch_size == (0,)


def test_tags_may_be_any_object(tq, part):
    tags = {"t": (1, 2), "b": b"\0streamq value\0", "f": Fraction(1, 2), "big": 2**80, "ids": {1: np.float32(2)}}
    assert_same(tq.kv_put("a", part, tag=tags).tags, [tags])
    assert_same(tq.kv_list(part), {part: {"a": tags}})


def test_listing(tq, part):
    tq.kv_clear("a", part)
    assert tq.kv_list(part) == {} and part not in tq.kv_list()
    tq.kv_batch_put(["b", "a"], part, tags=[{}, {"n": 1}])
    tq.kv_put("b", part, {"x": 1})
    assert list(tq.kv_list()[part].items()) == [("b", {}), ("a", {"n": 1})]
    tq.kv_clear(["a", "b", "unknown"], part)
    assert tq.kv_list(part) == {part: {}}


def test_a_get_of_what_is_not_there_is_a_value_error(tq, part):
    with pytest.raises(ValueError, match="no key"):
        tq.kv_batch_get("a", part)
    tq.kv_put("a", part, {"x": 1})
    tq.kv_put("bare", part, tag={})
    for keys, message in [(["a", "gone"], "no key 'gone'"), (["a", "bare"], "no field"), ([], "empty")]:
        with pytest.raises(ValueError, match=message):
            tq.kv_batch_get(keys, part)


def test_a_rejected_put_leaves_nothing(tq, part):
    two = TensorDict({"x": torch.ones(2, 1)}, 2)
    for keys, fields, tags in [
        (["a", "a"], two, None),
        (["a", "b"], two, [{}]),
        (["a"], two, None),
        (["a"], None, None),
    ]:
        with pytest.raises(ValueError):
            tq.kv_batch_put(keys, part, fields, tags)
    with pytest.raises(ValueError, match="cannot be pickled"):
        tq.kv_put("a", part, {"x": (number for number in ())})
    assert tq.kv_list(part) == {}


def test_a_field_may_change_its_dtype_a_chunk_at_a_time(tq, part):
    keys, rows = list("abcd"), torch.arange(8).view(4, 2) / 4
    tq.kv_batch_put(keys, part, TensorDict({"log_probs": -rows.half()}, 4))
    tq.kv_batch_put(keys[:2], part, TensorDict({"log_probs": rows[:2].bfloat16()}, 2))
    assert_same(tq.kv_batch_get(keys, part)["log_probs"].values(), torch.cat([rows[:2], -rows[2:]]).view(-1))
    tq.kv_batch_put(keys[2:], part, TensorDict({"log_probs": rows[2:].bfloat16()}, 2))
    assert_same(tq.kv_batch_get(keys, part)["log_probs"].values(), rows.bfloat16().view(-1))


def test_a_get_of_two_dtypes_changes_no_value(tq, part):
    assert_same(column(tq, part, "x", [torch.tensor(0.5), torch.tensor(3)]), torch.tensor([0.5, 3.0]))
    with pytest.raises(ValueError, match=r"float32 and torch.int64"):
        column(tq, part, "y", [torch.ones(1), torch.tensor([2**40 + 1])])
    assert tq.kv_batch_get("k1", part)["y"].values().tolist() == [2**40 + 1]


def test_a_native_reader_is_told_of_rows_that_differ_in_kind(tq, part, shared_address):
    keys = put_rows(tq, part, "x", [torch.ones(2), "text"])
    with streamq.sync.connect(shared_address) as sq:
        [stream] = [sq.stream(name) for name in sq.streams() if name.endswith(f"/{part}")]
        assert stream.get(keys[1:])["x"] == ["text"]
        with pytest.raises(streamq.SchemaError, match="differ in kind"):
            stream.get(keys)


def test_results_are_private_and_writable(tq, part):
    column(tq, part, "x", [torch.ones(2)]).values().zero_()
    assert tq.kv_batch_get("k0", part)["x"].values().tolist() == [1, 1]


def test_a_data_parser_runs_before_the_put(tq, part):
    tq.kv_put("a", part, {"x": "abc"}, data_parser=lambda d: {"x": [torch.ones(len(s)) for s in d["x"]]})
    assert tq.kv_batch_get("a", part)["x"].values().tolist() == [1, 1, 1]
    with pytest.raises(ValueError, match="data_parser"):
        tq.kv_put("a", part, {"x": 1}, data_parser=lambda _: {})


async def test_a_data_parser_gets_lists_of_its_own_and_no_event_loop(tq, part):
    nested = torch.nested.as_nested_tensor([torch.ones(1), torch.ones(2)], layout=torch.jagged)
    given = {"text": NonTensorStack("a", "b"), "info": NonTensorStack({"n": 1}, {"n": 2}), "dense": torch.ones(2)}
    fields, loop = TensorDict({**given, "nested": nested}, 2), asyncio.get_running_loop()

    def parse(columns):
        assert [type(columns[name]) for name in ("text", "info", "nested", "dense")] == [list] * 3 + [torch.Tensor]
        asyncio.run_coroutine_threadsafe(asyncio.sleep(0), loop).result(30)
        columns["text"][0] = asyncio.run(asyncio.sleep(0, "parsed"))
        columns["info"][0]["n"] = 5
        columns["nested"][0].zero_()
        return columns | {"dense": columns["dense"].mul_(2).numpy(), "info": tuple(columns["info"])}

    await tq.async_kv_batch_put(["a", "b"], part, fields, data_parser=parse)
    got = await tq.async_kv_batch_get(["a", "b"], part)
    assert (got["text"], got["info"], got["dense"]) == (["parsed", "b"], [{"n": 5}, {"n": 2}], [2, 2])
    assert got["nested"].values().tolist() == [0, 1, 1]
    assert (fields["info"][0], fields["dense"].tolist(), nested.values().tolist()) == ({"n": 1}, [1, 1], [1, 1, 1])


@pytest.mark.parametrize("rows", [1, 300])
async def test_values_are_not_decoded_on_the_callers_loop(tq, part, rows):
    class Witness:
        def __reduce__(self):
            return threading.get_ident, ()

    keys = list(map(str, range(rows)))
    await tq.async_kv_batch_put(keys, part, TensorDict({"x": containers.stack([Witness()] * rows)}, rows))
    assert threading.get_ident() not in (await tq.async_kv_batch_get(keys, part))["x"]


def test_threads_and_event_loops_share_the_client_and_lose_no_tag(tq, part):
    async def tag(thread, call):
        puts = [tq.async_kv_put(f"{thread}-{call}-{n}", part, {"n": n}, {"n": n}) for n in range(4)]
        assert [meta.tags for meta in await asyncio.gather(*puts)] == [[{"n": n}] for n in range(4)]
        await tq.async_kv_put("all", part, tag={f"{thread}-{call}": call})

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda thread: [asyncio.run(tag(thread, call)) for call in range(10)], range(4)))
    assert len(tq.kv_list(part)[part]["all"]) == 40


async def test_a_cancelled_call_leaves_the_client_usable(tq, part):
    tq.init()
    put = asyncio.ensure_future(tq.async_kv_put("a", part, {"x": 1}))
    await asyncio.sleep(0)
    put.cancel()
    await tq.async_kv_put("a", part, {"x": 2})
    assert (await tq.async_kv_batch_get("a", part))["x"] == [2]


async def test_a_cancelled_put_stops_reading_its_tensors(tq, part):
    begun, changed, ids = threading.Event(), threading.Event(), torch.ones(3)

    class Slow:
        def __reduce__(self):
            begun.set()
            changed.wait(0.2)
            return int, ()

    for _ in range(3):  # so that the client has space in hand
        await tq.async_kv_put("a", part, {"x": ids})
    put = asyncio.ensure_future(tq.async_kv_put("a", part, {"slow": Slow(), "x": ids}))
    await asyncio.to_thread(begun.wait)
    put.cancel()
    await asyncio.wait([put])
    ids.zero_()
    changed.set()
    await tq.async_kv_put("a", part, tag={"after": True})
    assert (await tq.async_kv_batch_get("a", part))["x"][0].tolist() == [1, 1, 1]


async def test_ranks_read_and_write_through_chunks_of_a_batch_meta(tq, part):
    client, keys = tq.get_client(), list("abcdé")
    tq.kv_batch_put(keys, part, TensorDict({"x": torch.arange(5), "y": torch.ones(5)}, 5), [{"v": 1}] * 5)
    meta = (await client.async_kv_retrieve_meta(keys=keys, partition_id=part)).select_fields(["x", "absent"])
    tq.kv_put("a", part, tag={"v": 2})
    chunks = pickle.loads(pickle.dumps(meta.chunk(chunks=3)))
    assert [chunk.size for chunk in chunks] == [2, 2, 1]
    done = [
        await client.async_put(TensorDict({"z": (await client.async_get_data(c))["x"] * 2}, c.size), c) for c in chunks
    ]
    whole = tq.BatchMeta.concat([tq.BatchMeta(), *done])
    assert whole.field_names == ["x", "z"] and whole.partition_ids == [part] * 5
    assert await client.async_kv_retrieve_keys(global_indexes=whole.global_indexes, partition_id=part) == keys
    assert tq.kv_batch_get(keys, part)["z"].tolist() == [0, 2, 4, 6, 8]
    whole.update_custom_meta([{"w": 3}] * 5)
    client.set_custom_meta(whole)
    assert tq.kv_list(part)[part]["a"] == {"v": 2, "w": 3}

    client.clear_samples(chunks[0])
    assert client.kv_retrieve_keys(whole.global_indexes, part) == [None, None, *keys[2:]]
    assert client.kv_retrieve_meta(["a"], part).size == 0
    for call in (lambda: client.get_data(whole), lambda: client.put(TensorDict({"z": torch.arange(5)}, 5), whole)):
        with pytest.raises(tq.StorageKeyNotFoundError):
            call()


def test_rows_without_keys_are_not_listed(tq, part):
    client = tq.get_client()
    meta = client.put(TensorDict({"x": torch.arange(3)}, 3), partition_id=part)
    assert client.get_data(meta[1:])["x"].tolist() == [1, 2] and tq.kv_list(part) == {part: {}}
    client.clear_partition(part)
    with pytest.raises(KeyError):
        client.get_data(meta)


def test_what_is_not_offered_names_its_equivalent(tq):
    with pytest.raises(AttributeError, match="length_field"):
        tq.SeqlenBalancedSampler  # noqa: B018
    with pytest.raises(AttributeError, match="save_checkpoint"):
        tq.get_client().async_save_storage_checkpoint  # noqa: B018
    assert not hasattr(tq, "SeqlenBalancedSampler")
    assert not hasattr(tq, "no_such_name")


def test_a_jagged_tensor_is_what_the_public_constructor_makes():
    values, offsets = torch.arange(20.0).view(4, 5), torch.tensor([0, 2, 5])
    made = containers.jagged(values, offsets, [2, 3], 1)
    public = torch.nested.nested_tensor_from_jagged(values, offsets, jagged_dim=2, min_seqlen=2, max_seqlen=3)
    assert (made.shape, made._maybe_min_seqlen, made._maybe_max_seqlen) == (public.shape, 2, 3)
    for nested in (made, public, torch.nested.as_nested_tensor(list(public.unbind()), layout=torch.strided)):
        assert [row.tolist() for row in containers.rows_of(nested)] == [row.tolist() for row in public.unbind()]


@pytest.mark.parametrize("value", [None, "b", [1], {"a": 1}, torch.ones(2)], ids=type)
def test_a_stack_is_opened_however_it_was_made(value):
    public = NonTensorStack(*[NonTensorData(data=value, batch_size=[])] * 2)
    for column in (
        containers.stack([value] * 2),
        public,
        NonTensorStack(value, value),
        pickle.loads(pickle.dumps(public)),
    ):
        assert repr(containers.values_of(column)) == repr(column.tolist())


def locked(fields):
    with fields.lock_():
        return fields[:2]


@pytest.mark.parametrize(
    "use",
    [
        lambda fields: (fields["x"], len(fields.get("x")), fields.get("x")[1].data, list(fields.get("x"))[2]),
        lambda fields: [fields[[3, 1]], fields[5:7], fields[torch.arange(128) < 2], fields.chunk(64)[1]],
        lambda fields: [fields.clone(), fields.to("cpu"), fields.contiguous(), fields.select("x"), fields.to_dict()],
        lambda fields: [pickle.loads(pickle.dumps(fields)), b"streamq" in pickle.dumps(fields)],
        lambda fields: copy.deepcopy(fields),
        lambda fields: copy.copy(fields.get("x")),
        lambda fields: torch.cat([fields, fields[:2]]),
        lambda fields: torch.cat([fields.get("x")] * 2),
        lambda fields: torch.stack([fields.get("x")] * 2),
        lambda fields: torch.stack([fields, fields]),
        lambda fields: fields.repeat_interleave(2),
        lambda fields: TensorDict({"y": fields.get("x")}, 128),
        lambda fields: (fields["x"].__setitem__(0, "new"), fields),
        lambda fields: (fields.get("x").__setitem__(0, "new"), fields),
        lambda fields: (fields.get("x").tolist().clear(), fields),
        locked,
    ],
)
def test_a_long_stack_whose_items_are_made_late_behaves_as_any_other(use):
    def seen(value):
        if isinstance(value, TensorDict):
            return {name: seen(column) for name, column in value.items()}
        if isinstance(value, NonTensorStack | NonTensorData):
            return isinstance(value, NonTensorStack), value.batch_size, value.tolist()
        return list(map(seen, value)) if isinstance(value, list | tuple) else value

    values = [{"n": row} if row % 2 else str(row) for row in range(128)]
    ours = containers.tensordict({"x": containers.stack(list(values))}, 128)
    assert ours["x"] == values and type(ours.get("x")) is not NonTensorStack
    assert seen(use(ours)) == seen(use(TensorDict({"x": NonTensorStack(*values)}, 128)))


def test_many_lone_puts_come_back_in_any_order(tq, part):
    rows = [{"x": torch.arange(row % 3), "n": {"row": row}, "maybe": row % 5 or None} for row in range(130)]
    rows[7]["wide"] = torch.arange(10_000)
    for row, fields in enumerate(rows):
        tq.kv_put(str(row), part, fields)
    tq.kv_batch_put(["8", "9"], part, TensorDict({"x": torch.ones(2, 1, dtype=torch.int64)}, 2))
    rows[8]["x"] = rows[9]["x"] = torch.tensor([1])
    order = [8, 9, *np.random.default_rng(0).permutation(130).tolist()]
    got = tq.kv_batch_get(list(map(str, order)), part)
    tq.kv_batch_put([f"copy-{row}" for row in range(132)], part, got)
    for fields in got, tq.kv_batch_get([f"copy-{row}" for row in range(132)], part):
        for name, column in fields.items():
            assert_same(list(column.unbind()) if name == "x" else column.tolist(), [rows[row][name] for row in order])
    assert gc.isenabled()


def test_whatever_transferqueue_can_carry_is_carried(tq, part):
    class Local(enum.Enum):
        A = 1

    step, loop = 3, [1]
    loop.append(loop)
    nested = torch.nested.as_nested_tensor([torch.ones(1), torch.ones(2)], layout=torch.jagged)
    deep = functools.reduce(lambda inner, _: [inner], range(100), 1)
    value = {"f": lambda x: x + step, "enum": Local.A, "nested": nested, "view": memoryview(b"ab")}
    tq.kv_put("a", part, {"x": value, "loop": loop, "deep": deep}, {"f": value["f"]})
    got = tq.kv_batch_get("a", part)
    [value], [loop] = got["x"], got["loop"]
    assert (value["f"](1), value["enum"].value, value["view"], got["deep"]) == (4, 1, b"ab", [deep])
    assert value["nested"].offsets().tolist() == [0, 1, 3] and loop[1] is loop
    assert tq.kv_list(part)[part]["a"]["f"](1) == 4
    tq.kv_batch_put(["a", "b"], part, TensorDict({"text": np.array(["one", "two"])}, 2))
    assert tq.kv_batch_get(["a", "b"], part, "text")["text"] == ["one", "two"]


def test_stacks_share_no_state():
    def mutable(stack):
        parts = (stack, stack.tensordicts[0], stack.tensordicts[0]._tensordict)
        return {id(value) for part in parts for value in vars(part).values() if isinstance(value, list | dict | set)}

    one, other = containers.stack([1]), containers.stack([1])
    assert not mutable(one) & mutable(other)
    made = containers.stack([1, [2]])
    made.tensordicts[0].data = 5
    assert pickle.loads(pickle.dumps(made)).tolist() == [5, [2]] and containers.stack([1]).tolist() == [1]
    assert torch.cat([TensorDict({"x": made}, 2)] * 2)[1:].get("x").tolist() == [[2], 5, [2]]
