"""Times the replay buffer's return after a step's last trajectory, on whichever system serves `transfer_queue`.

`python -m tests.verl.benchmark.last_group OPTIONS_JSON REPORT_PATH`.
The other groups have finished, as before a straggler.
"""

import json
import pickle
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ray
import torch
import transfer_queue as tq
from omegaconf import OmegaConf
from verl.trainer.ppo.v1.replay_buffer import ReplayBuffer

from tests.verl.benchmark.job import OWN_RAY

TAG = {"status": "success", "prompt_len": 300, "response_len": 900, "seq_len": 1200, "global_steps": 1}
TAG |= {"min_global_steps": 1, "max_global_steps": 1}


def seconds_to_return(buffer, prompts, delay_s):
    uids = [f"{number:036}" for number in range(prompts)]  # as long as veRL's
    *keys, last = [f"{uid}_{session}_0" for uid in uids for session in range(8)]
    tq.kv_batch_put(keys, "train", tags=[TAG] * len(keys))
    statuses = ["finished"] * (prompts - 1) + ["running"]
    tq.kv_batch_put(uids, "train", tags=[{"is_prompt": True, "status": s, "global_steps": 1} for s in statuses])
    with ThreadPoolExecutor(1) as trainer:
        sampled = trainer.submit(buffer.sample, global_steps=1, partition_id="train", batch_size=prompts)
        time.sleep(delay_s)
        tq.kv_put(last, "train", {"responses": torch.arange(900)}, TAG)
        put_at = time.perf_counter()
        tq.kv_put(uids[-1], "train", tag={"status": "finished"})
        batch, _ = sampled.result()
        seconds = time.perf_counter() - put_at
    assert batch.keys == [*keys, last]
    tq.kv_clear(batch.keys, "train")
    return seconds


def times(kind, interval, prompts):
    """At ten moments, spread over a period of the polling. A period includes a listing, so it exceeds the interval."""
    buffer = kind("sync", {}, None, "drop", {}, poll_interval=interval)
    return [seconds_to_return(buffer, prompts, 0.35 + tenth * max(interval, 0.5) / 9.5) for tenth in range(10)]


def main(options, report):
    kinds = {f"veRL's buffer at {interval} s": (ReplayBuffer, interval) for interval in (2, 0.1)}
    if options["no_polling"]:
        from streamq.integrations.verl.replay_buffer import ReplayBuffer as Woken

        kinds["streamq's buffer"] = Woken, 0.1
    ray.init(**OWN_RAY)
    tq.init(OmegaConf.create({"backend": {"SimpleStorage": {"num_data_storage_units": 1}}}))
    try:
        report.write_bytes(pickle.dumps({name: times(*buffer, options["prompts"]) for name, buffer in kinds.items()}))
    finally:
        tq.close()


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), Path(sys.argv[2]))
