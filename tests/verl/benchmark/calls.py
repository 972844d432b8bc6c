"""The processor time of the drop-in's calls after a step's rollout: `python -m tests.verl.benchmark.calls [PROMPTS]`.

It makes the calls that job.py's trainer and one of its two ranks make, with the same fields, in one process.
"""

import asyncio
import gc
import sys
import time
from collections import Counter

import numpy as np
import torch
import verl.trainer.ppo.v1  # noqa: F401 - a full garbage collection visits all that a trainer has imported
from tensordict import TensorDict

from streamq.compat import transfer_queue as tq

seconds = Counter()
loop = asyncio.new_event_loop()  # veRL keeps one too. `asyncio.run` would make the `repr` of each result


def timed(call, *args):
    """Until its young objects have been through the collector, which a later call would otherwise pay for."""
    began = time.process_time()
    result = call(*args)
    result = loop.run_until_complete(result) if asyncio.iscoroutine(result) else result
    gc.collect(1)
    seconds[call.__name__] += time.process_time() - began
    return result


def put_trajectory(random, index, session):
    prompt, response = (torch.ones(random.integers(64, most), dtype=torch.int64) for most in (513, 2049))
    ids, steps = torch.cat([prompt, response]), {"min_global_steps": 1, "max_global_steps": 1}
    fields = {
        **dict.fromkeys(["responses", "response_mask", "loss_mask"], response),
        **dict.fromkeys(["rollout_log_probs", "rm_scores"], response.float()),
        **dict.fromkeys(["input_ids", "position_ids"], ids),
        **{name: {} for name in ("tools_kwargs", "interaction_kwargs", "multi_modal_inputs")},
        **{"prompts": prompt, "dummy_tensor": torch.zeros(1, dtype=torch.uint8), "uid": f"q{index}", "index": index},
        **{"session_id": session, "global_steps": 1, "num_turns": 2, "data_source": "arithmetic", "ability": "math"},
        "raw_prompt": [{"role": "user", "content": [{"type": "text", "text": f"question {index}"}]}],
        "reward_model": {"style": "rule", "ground_truth": str(index)},
        "extra_info": {"index": index, "split": "train"},
        "extra_fields": {**steps, "reward_extra_info": {}},
        "metrics": {},
        "agent_name": "stand_in",
    }
    tag = {"status": "success", "prompt_len": len(prompt), "response_len": len(response), "seq_len": len(ids), **steps}
    return tq.kv_put(f"q{index}_{session}_0", "train", fields, tag).keys[0]


def like(column, *names):
    made = torch.nested.nested_tensor_from_jagged(column.values().float(), column.offsets())
    return TensorDict(dict.fromkeys(names, made), len(column.offsets()) - 1)


def step(keys):
    client = tq.get_client()

    def get(*fields):
        return timed(tq.kv_batch_get, keys, "train", list(fields))

    own, others = timed(client.async_kv_retrieve_meta, keys, "train").chunk(2)
    outputs = like(timed(client.async_get_data, own)["input_ids"], "log_probs", "entropy")
    timed(client.async_put, outputs, own)
    client.put(like(client.get_data(others.select_fields(["input_ids"]))["input_ids"], *outputs.keys()), others)
    timed(client.async_kv_retrieve_keys, [*own.global_indexes, *others.global_indexes], "train")
    masks = get("entropy", "log_probs", "response_mask", "responses", "rollout_log_probs")["response_mask"]
    timed(tq.kv_batch_put, keys, "train", like(masks, "old_log_probs", "entropy"))
    get("uid", "response_mask", "rm_scores", "rollout_log_probs", "old_log_probs", "ref_log_prob", "values")
    timed(tq.kv_batch_put, keys, "train", like(masks, "advantages", "returns"))
    timed(client.async_get_data, timed(client.async_kv_retrieve_meta, keys, "train").chunk(2)[0])
    get("prompts", "responses", "response_mask", "values", "advantages", "returns", "rm_scores", "num_turns")
    timed(tq.kv_clear, keys, "train")


def main(prompts):
    tq.init({"backend": {"StreamQ": {"memory": "2GiB"}}})
    random = np.random.default_rng(0)
    for number in 1, 2:  # the first step's batches land in fresh pages
        keys = [put_trajectory(random, index, session) for index in range(prompts) for session in range(8)]
        seconds.clear()
        step(random.permutation(keys).tolist())  # as balancing by length leaves them
        parts = ", ".join(f"{name} {spent:.2f}" for name, spent in seconds.most_common())
        print(f"step {number}: {seconds.total():.2f} s ({parts})")
    tq.close()


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1024)
