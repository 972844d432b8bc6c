"""Random sequences of key-value calls, on real TransferQueue and on the drop-in.

The sequences stay clear of TransferQueue's faults. Each of those has a test below, which shows it on both.
"""

import asyncio
import itertools
import random
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from tensordict import NonTensorStack, TensorDict

from streamq.compat import transfer_queue as ours
from streamq.compat.conventions import Conventions
from streamq.compat.transfer_queue.lifecycle import attached
from streamq.compat.transfer_queue.sampler import policy_of
from tests.support import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
numbers = itertools.count()


@pytest.fixture(scope="module")
def theirs(ray):
    import transfer_queue
    from omegaconf import OmegaConf

    conf = OmegaConf.create(
        {"backend": {"SimpleStorage": {"num_data_storage_units": 1}, "StreamQ": {"memory": "64MiB"}}}
    )
    ours.init(conf)
    transfer_queue.init(conf)
    yield transfer_queue
    transfer_queue.close()
    ours.close()


def tensors(dtype, *sizes):
    def make(shape, first):
        return (torch.arange(int(np.prod(shape))) + first).to(dtype).reshape(shape)

    return st.builds(make, st.tuples(*sizes), st.integers(0, 9))


LENGTH, PLAIN = st.integers(1, 3), st.none() | st.booleans() | st.integers(-9, 2**40) | st.text("aé\0", max_size=2)
OBJECTS = st.recursive(
    PLAIN | st.floats(allow_nan=False) | st.sampled_from([Fraction(1, 3), np.arange(3), np.float32(2), b"\xff"]),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("xy"), inner | tensors(torch.int16, LENGTH))
    ),
    max_leaves=3,
)
FIELDS = {
    "tokens": tensors(torch.int64, st.integers(0, 3)),
    "reward": tensors(torch.float32),
    "experts": tensors(torch.bfloat16, LENGTH, st.just(2)),
    "image": tensors(torch.uint8, LENGTH, LENGTH),
    "any_rank": tensors(torch.bool) | tensors(torch.bool, LENGTH) | tensors(torch.bool, LENGTH, LENGTH),
    "optional": st.none() | tensors(torch.float64, LENGTH),
    "either": tensors(torch.int32, LENGTH) | PLAIN,
    "object": OBJECTS,
}
KEYS = st.lists(st.sampled_from(["a", "b", "c", "é"]), min_size=1, unique=True)
TAG = st.dictionaries(
    st.sampled_from("st"), PLAIN | st.dictionaries(st.sampled_from("xy"), PLAIN) | st.just(Fraction(2))
)
NAMES = st.lists(st.sampled_from(list(FIELDS)), min_size=1, unique=True, max_size=5)
SELECTION = st.none() | st.sampled_from(list(FIELDS)) | st.lists(st.sampled_from([*FIELDS, "values"]), unique=True)


def as_column(rows):
    """As veRL builds one."""
    if not all(isinstance(row, torch.Tensor) for row in rows):
        return NonTensorStack(*rows)
    if len({row.shape for row in rows}) == 1:
        return torch.stack(rows)
    try:
        return torch.nested.as_nested_tensor(rows, layout=torch.jagged)
    except RuntimeError:
        return NonTensorStack(*rows)


def plain(value):
    """What a caller can tell about a result."""
    if isinstance(value, TensorDict):
        return list(value.batch_size), {name: plain(column) for name, column in value.items()}
    if isinstance(value, NonTensorStack):
        return "stack", value.tolist()
    if isinstance(value, torch.Tensor) and value.layout == torch.jagged:
        padded = value.to_padded_tensor(0) if value._ragged_idx == 1 and value.values().numel() else None
        return "jagged", value._ragged_idx, value.offsets(), value.values().detach(), value.lengths(), padded
    if isinstance(value, torch.Tensor) and value.is_nested:
        return "strided", list(value.unbind())
    if type(value).__name__ == "KVBatchMeta":
        return value.keys, value.tags, value.partition_id, value.fields, value.extra_info, value.size
    if type(value).__name__ == "BatchMeta":
        names = value.size and value.field_names  # with no rows, TransferQueue's has all of the partition's fields
        return value.size, value.partition_ids, names, value.is_ready, value.custom_meta, value.extra_info
    return [plain(item) for item in value] if type(value) is list else value


def outcome(call, tq):
    try:
        result = call(tq)
        return plain(asyncio.run(result) if asyncio.iscoroutine(result) else result)
    except (ValueError, TypeError, RuntimeError) as error:
        return next(kind.__name__ for kind in (RuntimeError, ValueError, TypeError) if isinstance(error, kind))


def compare(call, theirs):
    got, expected = outcome(call, ours), outcome(call, theirs)
    try:
        assert_same(got, expected)
    except (AssertionError, ValueError):
        raise AssertionError(f"streamq: {got}\nTransferQueue: {expected}") from None


def draw_call(draw, partition, present):
    keys, prefix = draw(KEYS), draw(st.sampled_from(["", "async_"]))
    whole = [key for key in keys if key in present] or keys  # all present, or all missing
    select, tags = draw(SELECTION), draw(st.none() | st.lists(TAG, min_size=len(keys), max_size=len(keys)))

    def call(name, **arguments):
        return lambda tq: getattr(tq, prefix + name)(**arguments)

    def columns(rows):
        drawn = {name: draw(st.lists(FIELDS[name], min_size=rows, max_size=rows)) for name in draw(NAMES)}
        return TensorDict({name: as_column(values) for name, values in drawn.items()}, rows)

    match draw(
        st.sampled_from(["put", "batch_put", "batch_put", "tag", "get", "get", "by_meta", "clear", "rank", "bad"])
    ):
        case "put":
            fields = {name: draw(FIELDS[name]) for name in draw(NAMES)}
            return call("kv_put", key=keys[0], partition_id=partition, fields=fields, tag=tags and tags[0])
        case "batch_put":
            return call("kv_batch_put", keys=keys, partition_id=partition, fields=columns(len(keys)), tags=tags)
        case "tag":
            return call("kv_batch_put", keys=keys, partition_id=partition, tags=tags)
        case "get":
            asked = draw(st.sampled_from([whole, whole[0], whole * 2]))
            return call("kv_batch_get", keys=asked, partition_id=partition, select_fields=select)
        case "by_meta":
            fields = draw(st.none() | NAMES)
            return lambda tq: getattr(tq, prefix + "kv_batch_get_by_meta")(
                meta=tq.KVBatchMeta(whole, [{}] * len(whole), partition, fields), select_fields=select
            )
        case "clear":
            return call("kv_clear", keys=draw(st.sampled_from([keys, keys[0]])), partition_id=partition)
        case "rank":
            output, chunks = columns(-(-len(whole) // 2)), draw(st.integers(1, 3))
            return lambda tq: as_a_rank(tq, whole, partition, output, chunks)
    name = draw(st.sampled_from(["kv_batch_get", "kv_clear"]))
    return call(name, keys=draw(st.sampled_from([[], [1], ("a",), None])), partition_id=partition)


async def as_a_rank(tq, keys, partition, output, chunks):
    client = tq.get_client()
    meta = await client.async_kv_retrieve_meta(keys=keys, partition_id=partition, create=False)
    seen = [plain(meta), plain(meta.chunk(chunks=chunks)), plain(tq.BatchMeta.concat(meta.chunk(chunks)))]
    if meta.size:
        half = meta.select_fields(["tokens", "either", "object"]).chunk(2)[0]
        seen += [await client.async_get_data(half), await client.async_put(data=output, metadata=half)]
        seen.append(await client.async_kv_retrieve_keys(global_indexes=half.global_indexes, partition_id=partition))
    return seen


@settings(max_examples=40, phases=[Phase.generate])  # shrinking would take TransferQueue many minutes
@given(st.data())
def test_sequences_of_calls_have_the_same_outcomes(theirs, data):
    partitions = [f"p{next(numbers)}" for _ in range(2)]
    present = dict.fromkeys(partitions, ())
    for _ in range(12):
        partition = data.draw(st.sampled_from([partitions[0]] * 3 + partitions[1:]))
        call = draw_call(data.draw, partition, present[partition])
        compare(call, theirs)
        assert_same(ours.kv_list(partition), listing := theirs.kv_list(partition))
        present[partition] = listing.get(partition, ())
    for key in present[partition]:
        compare(lambda tq, key=key: tq.kv_batch_get(key, partition), theirs)


@settings(max_examples=60)
@given(KEYS, KEYS, st.lists(st.integers(0, 3), max_size=4), st.integers(1, 5), st.lists(TAG, min_size=2, max_size=2))
def test_kv_batch_metas_behave_alike(theirs, keys, others, order, chunks, infos):
    def meta(tq, keys=keys, info=infos[0]):
        return tq.KVBatchMeta(keys, [{"key": key} for key in keys], "p", ["x"], info)

    def reordered(tq):
        (batch := meta(tq)).reorder([row % len(keys) for row in order])
        return batch

    for call in [
        reordered,
        lambda tq: meta(tq).select_keys(others),
        lambda tq: meta(tq).chunk(chunks),
        lambda tq: tq.KVBatchMeta.concat(meta(tq).chunk(chunks)).keys,
        lambda tq: (tq.KVBatchMeta.concat([meta(tq), meta(tq, others, infos[1])]).extra_info or {}).get("s"),
        lambda tq: tq.KVBatchMeta.concat([]),
    ]:
        compare(call, theirs)


def task_call(chance, partition, size, may_clear):
    """Rows are told apart by their tags, since each system numbers them in its own way."""
    task, rows, keys = chance.choice("AB"), chance.randint(1, 3), chance.sample("abcé", chance.randint(1, 4))
    config = {"dp_rank": chance.randrange(2), "batch_index": chance.randrange(3)}
    fields = [["x", "y"], ["x"], ["y"]][config["batch_index"]]  # those who share a batch ask for the same
    config |= {"task_name": task, "partition_id": partition}

    def data(rows):
        return TensorDict({name: torch.arange(rows * 2).view(rows, 2) + first for name in fields}, rows)

    def seen(client, meta):
        order = meta.select_samples(np.argsort(meta.global_indexes).tolist())
        return [order, order.production_status.tolist(), order.is_ready and client.get_data(order)]

    def tagged(client, meta):
        meta.update_custom_meta([{"row": first + row} for row in range(meta.size)])
        client.set_custom_meta(meta)
        return meta.production_status.tolist(), meta.field_names

    def status(client, indexes, flags):
        if indexes is not None:
            everything = client.get_meta([], 1, partition, "force_fetch")
            assert indexes.tolist() == sorted(everything.global_indexes)
        return flags

    first = 10 * next(numbers)
    calls = {
        "put": lambda tq, c: tagged(c, c.put(data(rows), partition_id=partition)),
        "keys": lambda tq, c: tq.kv_batch_put(keys, partition, data(len(keys)), [{"key": key} for key in keys]),
        "insert": lambda tq, c: tagged(c, c.get_meta(fields, rows, partition, "insert")),
        "fetch": lambda tq, c: seen(c, c.get_meta(fields, size, partition, "fetch", task, config)),
        "list": lambda tq, c: seen(c, c.get_meta(fields[:1], 1, partition, "force_fetch")),
        "consumed": lambda tq, c: status(c, *c.get_consumption_status(task, partition)),
        "produced": lambda tq, c: status(c, *c.get_production_status(fields, partition)),
        "checks": lambda tq, c: [
            c.check_consumption_status(task, partition),
            c.check_production_status(fields, partition),
        ],
        "drop": lambda tq, c: [c.clear_partition(partition), partition in c.get_partition_list()],
        "reset": lambda tq, c: c.reset_consumption(partition, None if rows == 1 else task),
        "clear": lambda tq, c: tq.kv_clear(keys[0], partition),
    }
    names = [*list(calls)[: 11 if may_clear else 9], "put", "keys", "fetch", "fetch", "fetch"]
    return calls[chance.choice(names)]


@pytest.mark.parametrize(
    ("sampler", "options"), [("SequentialSampler", ()), ("GRPOGroupNSampler", (2,)), ("RankAwareSampler", ())]
)
def test_sequences_of_task_calls_have_the_same_outcomes(theirs, ray, sampler, options, monkeypatch):
    def steady(own, partition):
        """TransferQueue's order follows its indexes, which it reuses. Its status of rows just inserted may raise."""
        own.index_manager.reusable_indexes.clear()
        if (rows := own.partitions.get(partition)) is not None:
            rows.ensure_samples_capacity(max(rows.global_indexes, default=0) + 1)

    controller, made = ray.get_actor("TransferQueueController", "transfer_queue"), getattr(theirs, sampler)(*options)
    ray.get(controller.__ray_call__.remote(lambda own: vars(own).update(sampler=made, polling_mode=True)))
    conventions = Conventions(**policy_of(getattr(ours, sampler)(*options)), polling_mode=True)
    monkeypatch.setattr(attached(), "conventions", conventions)
    for seed in range(6):
        chance, partition, size = random.Random(f"{sampler}{seed}"), f"p{next(numbers)}", 2 + seed % 2 * 2
        for _ in range(24):
            ray.get(controller.__ray_call__.remote(steady, partition))
            call = task_call(chance, partition, size, may_clear=sampler == "SequentialSampler")
            compare(lambda tq, call=call: call(tq, tq.get_client()), theirs)


def test_batch_metas_made_by_hand_behave_alike(theirs):
    nested = torch.nested.as_nested_tensor([torch.ones(length) for length in (1, 2, 3)], layout=torch.jagged)
    more = TensorDict({"n": nested, "r": torch.ones(3), "s": NonTensorStack(*"abc")}, 3)
    schema = {"x": {"dtype": torch.int64, "shape": (5,), "is_nested": False, "is_non_tensor": False}}

    def seen(tq):
        meta = tq.BatchMeta([4, 5, 6], ["p"] * 3, schema, np.array([1, 0, 1]), {"e": 1}, [{"t": 1}] * 3)
        grown = tq.BatchMeta([4, 5, 6], ["p"] * 3).add_fields(more)
        (whole := meta.union(grown)).reorder([2, 0, 1])
        metas = [meta, grown, whole, whole[1:], tq.BatchMeta.concat(whole.chunk(2)), whole.select_fields(["n"])]
        return [
            [m, m.global_indexes, m.production_status.tolist(), m.samples[1].production_status]
            + [[m.get_dtypes(n), m.get_shapes(n), m.samples[1].fields[n]["shape"]] for n in m.field_names]
            for m in metas
        ]

    assert repr(plain(seen(ours))) == repr(plain(seen(theirs)))


def some_keys_missing(tq, part):
    tq.kv_put("a", part, {"x": 1})
    return len(tq.kv_batch_get(["a", "b"], part))


def put_through_an_old_meta(tq, part):
    tq.kv_put("a", part, tag={"status": "old"})
    meta = tq.get_client().kv_retrieve_meta(["a"], part)
    tq.kv_put("a", part, tag={"status": "new"})
    tq.get_client().put(TensorDict({"x": torch.ones(1, 1)}, 1), meta)
    return tq.kv_list(part)[part]["a"]["status"]


async def concurrent_tags(tq, part):
    tq.kv_put("a", part, tag=dict.fromkeys(map(str, range(8)), 0))
    await asyncio.gather(*(tq.async_kv_put("a", part, tag={str(name): 1}) for name in range(8)))
    return all(tq.kv_list(part)[part]["a"].values())


def dtype_conflict(tq, part):
    tq.kv_put("a", part, {"x": torch.ones(1)})
    tq.kv_put("b", part, {"x": torch.tensor([2**40 + 1])})
    return tq.kv_batch_get(["a", "b"], part)["x"][1].item()


def rejected_put(tq, part):
    with pytest.raises(ValueError):
        tq.kv_batch_put(["a", "b"], part, tags=[{}])
    return list(tq.kv_list(part).get(part, ()))


def equal_position_ids(tq, part):
    tq.kv_batch_put(["a", "b"], part, TensorDict({"position_ids": torch.ones(2, 4, 6)}, 2))
    return tq.kv_batch_get(["a", "b"], part)["position_ids"].offsets().tolist()


def tuples_and_sets(tq, part):
    tq.kv_put("a", part, {"x": {"y": (1,), "z": {2}}})
    return tq.kv_batch_get("a", part)["x"][0]


@pytest.mark.parametrize(
    ("fault", "on_theirs", "on_ours"),
    [
        (some_keys_missing, 1, "ValueError"),
        (put_through_an_old_meta, "old", "new"),
        (concurrent_tags, False, True),
        (dtype_conflict, float(2**40), "ValueError"),
        (rejected_put, ["a", "b"], []),
        (equal_position_ids, [0, 4, 8], [0, 6, 12]),
        (tuples_and_sets, {"y": [1], "z": [2]}, {"y": (1,), "z": {2}}),
    ],
)
def test_a_fault_is_not_copied(theirs, fault, on_theirs, on_ours):
    assert [outcome(lambda tq: fault(tq, fault.__name__), tq) for tq in (theirs, ours)] == [on_theirs, on_ours]


def dapo_step(tq, buffer_class, together):
    """How many groups a step of 8 discards as surplus, if `together` groups end between two listings.

    Groups end in the order of their numbers. Groups 0 and 8 have equal rewards, so they are filtered out.
    """
    started, running = itertools.count(), []

    def start(count):
        uids = [f"q{next(started)}" for _ in range(count)]
        running.extend(uids)
        tq.kv_batch_put(uids, "train", tags=[{"is_prompt": True, "status": "running", "global_steps": 1}] * count)

    def end_some(*_):
        for uid in running[:together]:
            scores = torch.tensor([[0.0], [float(uid not in ("q0", "q8"))]])
            tq.kv_batch_put([f"{uid}_0_0", f"{uid}_1_0"], "train", TensorDict({"rm_scores": scores}, 2), [{"n": 1}] * 2)
            tq.kv_put(uid, "train", tag={"status": "finished"})
        del running[:together]

    dapo = {"refill_fn": start, "filter_groups_metric": "reward", "train_batch_size": 8, "gen_batch_size": 1}
    buffer = buffer_class("sync", {}, None, "drop", {}, **dapo)
    buffer._wait_for_next_poll = end_some
    start(8)
    batch, metrics = buffer.sample(global_steps=1, partition_id="train", batch_size=8)
    tq.kv_clear(batch.keys, "train")
    assert len(batch) == 16 and metrics["training/filter_groups/evicted_samples"] == 2
    return metrics.get("training/filter_groups/discarded_surplus_samples", 0)


@pytest.mark.parametrize(("together", "surplus"), [(8, 0), (1, 2)])
def test_dapos_surplus_follows_when_groups_end_and_not_the_system(theirs, monkeypatch, together, surplus):
    """veRL's own buffer starts two prompts for a filtered group, unless the same listing shows enough good ones."""
    from verl.trainer.ppo.v1 import replay_buffer

    for tq in (theirs, ours):
        monkeypatch.setattr(replay_buffer, "tq", tq)
        assert dapo_step(tq, replay_buffer.ReplayBuffer, together) == surplus
