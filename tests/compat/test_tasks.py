"""The task calls, and the options that shape the drop-in's answers, with no TransferQueue installed."""

import asyncio
import multiprocessing
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from tensordict import TensorDict

from streamq.compat import controller
from streamq.compat import transfer_queue as tq
from streamq.compat.transfer_queue import lifecycle
from tests.support import assert_same


@pytest.fixture
def init(shared_address):
    def init(own=(), **controller):
        tq.init({"controller": controller, "backend": {"StreamQ": {"address": shared_address, **dict(own)}}})
        return tq.get_client()

    yield init
    tq.close()


def numbers(count, name="x", first=0):
    return TensorDict({name: torch.arange(first, first + count)}, count)


def fetch(client, size, task="train", fields=("x",), **config):
    meta = client.get_meta(list(fields), size, "p", task_name=task, sampling_config=config)
    return client.get_data(meta)["x"].tolist() if meta else []


def in_child(function, *args):
    child = multiprocessing.get_context("fork").Process(target=function, args=args)
    child.start()
    child.join()
    code = child.exitcode
    child.close()
    assert code == 0


def test_each_task_gets_each_row_once_however_many_ask(init):
    client = init(polling_mode=True)
    assert fetch(client, 1) == [] and client.get_consumption_status("train", "p") == (None, None)
    meta = client.put(numbers(65), partition_id="p")
    with ThreadPoolExecutor(4) as threads:
        batches = list(threads.map(lambda _: fetch(client, 4), range(20)))
    assert sorted(filter(None, batches)) == torch.arange(64).view(16, 4).tolist()
    indexes, flags = client.get_consumption_status("train", "p")
    assert (indexes.tolist(), flags.tolist()) == (meta.global_indexes, [1] * 64 + [0])
    assert not client.check_consumption_status("train", "p")
    client.clear_samples(meta[64])
    assert client.check_consumption_status("train", "p") and fetch(client, 2, "other") == [0, 1]
    assert client.reset_consumption("p", "train")
    assert (fetch(client, 2), fetch(client, 2, "other")) == ([0, 1], [2, 3])


async def test_a_fetch_waits_for_its_fields_and_then_gives_up(init, monkeypatch):
    monkeypatch.setenv("TQ_CONTROLLER_GET_METADATA_TIMEOUT", "300")
    client = init()
    rows = client.get_meta(["x"], 2, "p", mode="insert")
    waiting = asyncio.ensure_future(client.async_get_meta(["x"], 2, "p", task_name="train"))
    assert not (rows.is_ready or await client.async_check_production_status(["x"], "p"))
    rows[1].production_status.flags.writeable = False  # as it comes out of Ray's object store
    await client.async_put(numbers(1), rows[1])
    assert client.get_meta(["x"], 1, "p", "force_fetch").production_status.tolist() == [0, 1] and not waiting.done()
    await client.async_put(numbers(1), rows[0])
    assert (await waiting).global_indexes == rows.global_indexes
    tq.close()
    monkeypatch.setenv("TQ_CONTROLLER_GET_METADATA_TIMEOUT", "0")
    with pytest.raises(RuntimeError, match=r"no batch of 2.*polling_mode"):
        fetch(init(), 2)


def test_groups_are_whole_and_ranks_share_a_batch_in_every_process(init):
    client = init(sampler=tq.GRPOGroupNSampler(2), polling_mode=True)
    meta = client.put(numbers(6), partition_id="p")
    client.put(numbers(5, "y"), meta.select_samples([0, 2, 3, 4, 5]))
    asked = {"fields": ["x", "y"], "dp_rank": 0, "batch_index": 0}
    assert fetch(client, 2, **asked) == [2, 3]

    def another_rank():
        tq.init({"controller": {"sampler": "SequentialSampler"}})
        assert [fetch(tq.get_client(), 2, **asked | {"batch_index": n}) for n in range(3)] == [[2, 3], [4, 5], []]

    in_child(another_rank)
    with pytest.raises(RuntimeError, match="multiple of n_samples_per_prompt=2"):
        fetch(client, 3)
    client.put(numbers(1, "y"), meta.select_samples([1]))
    client.clear_samples(meta.select_samples([2, 3]))
    with pytest.raises(RuntimeError, match="0/0 have been cleared"):  # a late rank must not take the next rows
        fetch(client, 2, **asked)
    assert fetch(client, 2, **asked | {"batch_index": 2}) == [0, 1]


@pytest.mark.parametrize(("sampler", "workers"), [("RankAwareSampler", 0), ("RankAwareSampler", 2), (None, 0)])
def test_a_loader_gives_each_row_once_with_its_own_meta_and_to_a_late_rank_too(init, sampler, workers):
    client = init(sampler=sampler, polling_mode=True)
    for row in range(8):
        tq.kv_put(str(row), "p", {"x": torch.arange(row + 1), "text": str(row)})

    def loader():
        return tq.StreamingDataLoader(tq.StreamingDataset(None, 4, 3, ["x", "text"], "p", "train", 0, True), workers)

    def seen(loader):
        batches = [(data, client.kv_retrieve_keys(meta.global_indexes, "p")) for data, meta in loader]
        assert all(data["text"] == keys == [str(len(x) - 1) for x in data["x"].unbind()] for data, keys in batches)
        return ["".join(keys) for _, keys in batches]

    first, expected = loader(), ["012", "3", "456", "7"]
    assert seen(first) == expected
    assert seen(loader()) == (expected if sampler else [])
    first.reset()
    assert seen(first) == expected
    first.step("next")
    assert first.get_buffer() == []


def test_the_controller_is_found_only_while_there_is_an_engine(init, monkeypatch):
    init()
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "ray", ray := SimpleNamespace(get_actor=lambda name, namespace: (name, namespace)))
        controller.answer_look_ups.__wrapped__(lifecycle._current_conventions)
    assert ray.get_actor("other", namespace="n") == ("other", "n")
    assert ray.get_actor("TransferQueueController").get_config
    tq.close()
    with pytest.raises(ValueError, match=r"call init\(\) first"):
        ray.get_actor("TransferQueueController")


def test_a_sampler_of_the_users_is_sent_to_the_storage_backend(init):
    for sampler in type("Own", (tq.SequentialSampler,), {})(), "SeqlenBalancedSampler":
        with pytest.raises(ValueError, match="storage_backend: StreamQ"):
            init(sampler=sampler)


def test_rows_that_are_expected_count_until_they_come(init, monkeypatch):
    monkeypatch.setenv("TQ_PRE_ALLOC_SAMPLE_NUM", "3")
    client = init()
    first = client.put(numbers(2), partition_id="p")
    assert fetch(client, 2) == [0, 1] and not client.check_consumption_status("train", "p")
    assert client.get_production_status(["x"], "p")[1].tolist() == [[1], [1], [0]]
    client.clear_samples(first)
    client.put(numbers(1), partition_id="p")
    assert fetch(client, 1) == [0] and client.check_consumption_status("train", "p")


def test_a_checkpoint_has_what_was_consumed(init, tmp_path):
    client = init()
    client.put(numbers(4), partition_id="p")
    fetch(client, 2)
    tq.save_checkpoint(tmp_path)
    client.clear_partition("p")
    tq.load_checkpoint(tmp_path)
    assert fetch(client, 2) == [2, 3]


def test_a_cleared_partition_goes_and_its_name_can_be_used_again(init):
    client = init()
    for name in "p", "other":
        tq.kv_put("old", name, {"x": torch.tensor(1)})
    fetch(client, 1)
    in_child(lambda: tq.get_client().clear_partition("p"))
    assert list(tq.kv_list()) == client.get_partition_list() == ["other"]
    with ThreadPoolExecutor(1) as thread:
        clearing = thread.submit(lambda: [client.clear_partition("p") for _ in range(200)])
        while not clearing.done():
            tq.kv_put("racing", "p", {"x": torch.tensor(2)})
    client.clear_partition("p")
    tq.kv_put("new", "p", {"x": torch.tensor(3)})
    assert fetch(client, 1) == [3]


def test_a_batch_meta_can_be_made_from_indexes_and_knows_its_shapes(init):
    client = init()
    for key, length in ("a", 2), ("b", 3):
        tq.kv_put(key, "p", {"x": torch.ones(length), "text": key})
    meta = client.kv_retrieve_meta(["b", "a"], "p")
    assert (meta.get_shapes("x"), meta.get_dtypes("x")) == ([(3,), (2,)], [torch.float32] * 2)
    assert meta.field_schema["text"]["is_non_tensor"]
    made = tq.BatchMeta(meta.global_indexes, meta.partition_ids, field_schema=meta.field_schema)
    assert client.get_data(made)["text"] == ["b", "a"]
    client.clear_samples(made[0])
    with pytest.raises(tq.StorageKeyNotFoundError):
        client.get_data(made)


@pytest.mark.parametrize(
    ("installed", "option", "dense"),
    [("0.1.6", None, True), ("0.1.7", None, False), ("0.1.6", False, False), ("0.1.11", True, True)],
)
def test_rows_of_equal_shape_are_dense_as_in_an_old_transferqueue(
    init, tmp_path, monkeypatch, installed, option, dense
):
    (folder := tmp_path / f"TransferQueue-{installed}.dist-info").mkdir()
    (folder / "METADATA").write_text(f"Name: TransferQueue\nVersion: {installed}\n")
    monkeypatch.syspath_prepend(tmp_path)
    init({"dense_rows": option})
    equal = {"ids": torch.arange(6).view(2, 3), "position_ids": torch.arange(24).view(2, 4, 3)}
    tq.kv_batch_put(["a", "b"], "p", TensorDict(equal, 2))
    tq.kv_put("c", "p", {"ids": torch.arange(1)})

    def check():
        got = tq.kv_batch_get(["a", "b"], "p")
        assert [column.is_nested for column in got.values()] == [not dense] * 2
        assert_same({name: torch.stack(column.unbind()) for name, column in got.items()}, equal)
        assert tq.kv_batch_get(["a", "c"], "p")["ids"].is_nested

    check()
    in_child(check)
