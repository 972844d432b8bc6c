"""The replay buffer decides as veRL's own does, from the same history, and never polls."""

import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from streamq.compat import transfer_queue as tq
from streamq.errors import UsageError
from tests.support import eventually_sync

VIEWS = ["partitions", "pending_keys", "running_keys", "finished_keys", "failure_keys", "prompt_global_steps"]


@pytest.fixture(scope="module")
def verl(cluster, shared_address):
    """veRL's modules, with only the replay buffer's pointed at the drop-in: this process needs TransferQueue too."""
    from verl.trainer.ppo.v1 import PPOTrainer, replay_buffer

    from streamq.integrations.verl import replay_buffer as ours

    with pytest.raises(UsageError, match="streamq run"):
        ours.ReplayBuffer("sync")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(replay_buffer, "tq", tq)
        tq.init({"backend": {"StreamQ": {"address": shared_address}}})
        yield SimpleNamespace(module=replay_buffer, trainer=PPOTrainer)
        tq.close()


class Rollouts:
    """A trainer's side of a replay buffer. Each prompt's fate follows from its number."""

    def __init__(self, verl, custom, mode, seed=0, dapo=False, refill_failed=False, strategy="drop"):
        from omegaconf import OmegaConf

        self._trainer, self._seed, self._step, self.in_flight, self.refills = verl.trainer, seed, 1, [], []
        sampler = {"max_off_policy_threshold": 2, "max_off_policy_strategy": strategy, "sampler_kwargs": {}}
        if custom:
            sampler["custom_sampler"] = {
                "path": "pkg://streamq.integrations.verl.replay_buffer",
                "name": "ReplayBuffer",
            }
        self.trainer_mode = mode
        self.config = OmegaConf.create(
            {
                "trainer": {"v1": {"sampler": {**sampler, "sync_refill_failed_groups": refill_failed}}},
                "algorithm": {"filter_groups": {"enable": dapo, "metric": "reward", "max_inflight_gen_batches": 2}},
                "reward": {"reward_model": {"enable": False}},
                "data": {"train_batch_size": 3},
            }
        )
        self.buffer = verl.trainer._build_replay_buffer(self)
        tq.get_client().clear_partition("train")

    def _resolve_filter_groups_metric(self):
        return self._trainer._resolve_filter_groups_metric(self)

    def _add_prompts_to_generate(self, count):
        uids = [f"q{sum(self.refills) + number}" for number in range(count)]
        self.refills.append(count)
        self.in_flight += uids
        tq.kv_batch_put(
            uids, "train", tags=[{"is_prompt": True, "status": "pending", "global_steps": self._step}] * count
        )

    def finish_one(self):
        uid = self.in_flight.pop(random.Random(self._seed + len(self.in_flight)).randrange(len(self.in_flight)))
        fate = random.Random(f"{self._seed}{uid}").choice(["mixed", "mixed", "mixed", "alike", "partial", "failed"])
        tq.kv_put(uid, "train", tag={"status": "running"})
        for session in range({"failed": 0, "partial": 1}.get(fate, 2)):
            tq.kv_put(
                f"{uid}_{session}_0", "train", {"rm_scores": torch.tensor([session * (fate == "mixed")])}, {"n": 1}
            )
        tq.kv_put(uid, "train", tag={"status": "failure" if fate in ("partial", "failed") else "finished"})

    def train(self):
        """A group ends whenever the buffer waits. Ties between prompts, which veRL leaves to chance, go by name."""
        wait, select, history = self.buffer._wait_for_next_poll, self.buffer._select_prompt_uids, []
        self.buffer.poll_interval = 0
        self.buffer._wait_for_next_poll = lambda *args: (self.finish_one(), wait(*args))[1]
        self.buffer._select_prompt_uids = lambda partition, keys, size: select(partition, sorted(keys), size)
        if self.trainer_mode != "sync":
            self._add_prompts_to_generate(4)
        for self._step in range(1, 7):
            self._add_prompts_to_generate(3)
            batch, metrics = self.buffer.sample(global_steps=self._step, partition_id="train", batch_size=3)
            tq.kv_clear(batch.keys, "train")
            self.buffer._sync_metadata_from_transfer_queue()
            history.append(
                (batch.keys, batch.tags, metrics, [getattr(self.buffer, name)["train"].copy() for name in VIEWS])
            )
        return history, self.refills


@pytest.mark.parametrize(
    ("mode", "options", "evicted_for"),
    [
        ("sync", {"refill_failed": True}, ["rollout_failure"]),
        ("sync", {"dapo": True, "refill_failed": True}, ["filter_groups"]),
        ("colocate_async", {"dapo": True}, ["off_policy", "filter_groups", "rollout_failure"]),
        ("separate_async", {"strategy": "wait"}, ["rollout_failure"]),
    ],
)
def test_it_selects_evicts_and_refills_as_verls_own(verl, mode, options, evicted_for):
    ours, theirs = ([Rollouts(verl, custom, mode, seed, **options).train() for seed in range(3)] for custom in (1, 0))
    assert ours == theirs
    assert all(f"training/{reason}/evicted_samples" in str(ours) for reason in evicted_for)


def test_it_sleeps_until_a_group_ends_and_reads_only_changes(verl, monkeypatch):
    rollouts, read = Rollouts(verl, True, "colocate_async"), []
    buffer, apply = rollouts.buffer, rollouts.buffer._apply
    monkeypatch.setattr(buffer, "_apply", lambda name, changes: read.extend(changes.tags) or apply(name, changes))
    monkeypatch.setattr(verl.module, "time", SimpleNamespace(time=time.time, sleep=lambda s: s and sys.exit("polled")))
    rollouts._add_prompts_to_generate(50)
    with ThreadPoolExecutor(1) as thread:
        sampled = thread.submit(buffer.sample, global_steps=1, partition_id="train", batch_size=1)
        eventually_sync(lambda: "q49" in read)
        read.clear()
        tq.kv_put("q7_0_0", "train", {"x": 1}, {})
        eventually_sync(lambda: read)
        assert not sampled.done()
        tq.kv_put("q7", "train", tag={"status": "finished"})
        assert sampled.result()[0].keys == ["q7_0_0"] and read == ["q7_0_0", "q7"]
    assert buffer.poll_interval == 2  # `separate_async` would take every step for idle if this were left at 0


def test_it_follows_a_loaded_checkpoint(verl, tmp_path):
    rollouts = Rollouts(verl, True, "colocate_async")
    rollouts._add_prompts_to_generate(2)
    tq.save_checkpoint(tmp_path)
    tq.kv_put("q0", "train", tag={"status": "finished"})
    assert rollouts.buffer.get_sampleable_count(1, "train") == 1
    tq.load_checkpoint(tmp_path)
    assert rollouts.buffer.get_sampleable_count(1, "train") == 0 and rollouts.buffer.pending_keys["train"] == {
        "q0",
        "q1",
    }
