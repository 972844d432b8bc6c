"""Real TransferQueue, with its own controller and samplers, on `storage_backend: StreamQ`."""

import psutil
import pytest
import torch
from tensordict import NonTensorStack, TensorDict

from tests.support import assert_same


@pytest.fixture(scope="module")
def tq(ray):
    import transfer_queue
    from omegaconf import OmegaConf

    import streamq.integrations.transferqueue  # noqa: F401
    from streamq.integrations.ray import is_running

    backend = {"storage_backend": "StreamQ", "StreamQ": {"memory": "32MiB"}}
    controller = {"polling_mode": True, "sampler": transfer_queue.GRPOGroupNSampler(n_samples_per_prompt=2)}
    transfer_queue.init(OmegaConf.create({"backend": backend, "controller": controller}, flags={"allow_objects": True}))
    yield transfer_queue
    transfer_queue.close()
    assert not is_running()


def rows(count):
    tokens = torch.nested.as_nested_tensor([torch.arange(row + 1) for row in range(count)], layout=torch.jagged)
    return TensorDict({"tokens": tokens, "text": NonTensorStack(*map(str, range(count)))}, count)


def test_a_worker_that_never_imports_streamq_reads_and_writes(tq, ray):
    @ray.remote
    def score():
        import transfer_queue as tq

        tq.init()
        client = tq.get_client()
        meta = client.get_meta(["tokens"], 4, "train", task_name="reward")
        sums = [row.sum(0, keepdim=True) for row in client.get_data(meta)["tokens"].unbind()]
        client.put(TensorDict({"reward": torch.stack(sums)}, 4), meta)

    client = tq.get_client()
    client.put(rows(4), partition_id="train")
    ray.get(score.remote())
    assert not any("StorageUnit" in " ".join(process.info["cmdline"]) for process in psutil.process_iter(["cmdline"]))
    dataset = tq.StreamingDataset(
        config=ray.get(ray.get_actor("TransferQueueController", "transfer_queue").get_config.remote()),
        batch_size=2,
        micro_batch_size=2,
        data_fields=["reward", "text"],
        partition_id="train",
        task_name="train",
        dp_rank=0,
        should_check_consumption_status=True,
    )
    batches = [(batch["reward"].values().tolist(), list(batch["text"])) for batch, _ in dataset]
    assert batches == [([0, 1], ["0", "1"]), ([3, 6], ["2", "3"])]
    client.clear_partition("train")
    with pytest.raises(tq.StorageKeyNotFoundError):
        client.get_data(tq.BatchMeta([0], ["train"], {"tokens": {}}))


def test_keys_with_only_tags_and_a_field_whose_dtype_differs_by_partition(tq):
    tq.kv_put("bare", "one", tag={"n": 1})
    for partition, value in [("one", torch.ones(1)), ("two", torch.tensor([2**40 + 1]))]:
        tq.kv_put("a", partition, {"x": value})
    assert_same(
        [tq.kv_batch_get("a", name)["x"][0] for name in ("one", "two")], [torch.ones(1), torch.tensor([2**40 + 1])]
    )
    tq.kv_clear(["bare", "a"], "one")
    assert tq.kv_list("one") == {"one": {}}


def test_a_checkpoint_has_the_data(tq, tmp_path):
    tq.kv_batch_put(["a", "b"], "saved", rows(2))
    tq.save_checkpoint(tmp_path / "checkpoint")
    tq.kv_clear(["a", "b"], "saved")
    tq.load_checkpoint(tmp_path / "checkpoint")
    assert_same(list(tq.kv_batch_get(["b", "a"], "saved")["tokens"].unbind()), [torch.arange(2), torch.arange(1)])
