"""Stands in for the LLM server and the model's files, under veRL's real agent-loop worker."""

import functools
import json
import time

import numpy as np
import torch
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast
from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopOutput, register

from tests.verl.benchmark import stopwatch

VOCABULARY = 64


def save_model(directory):
    words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(VOCABULARY)}, unk_token="w0"))
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w1", pad_token="w0").save_pretrained(directory)
    (directory / "config.json").write_text(json.dumps({"model_type": "llama", "architectures": ["LlamaForCausalLM"]}))


class Prompts(torch.utils.data.Dataset):
    def __init__(self, count):
        self._count = count

    def __len__(self):
        return self._count

    def __getitem__(self, index):
        content = [{"type": "text", "text": f"question {index}"}]
        return {
            "raw_prompt": [{"role": "user", "content": content}],
            "dummy_tensor": torch.zeros(1, dtype=torch.uint8),
            "index": index,
            "data_source": "arithmetic",
            "ability": "math",
            "reward_model": {"style": "rule", "ground_truth": str(index)},
            "extra_info": {"index": index, "split": "train"},
            "tools_kwargs": {},
            "interaction_kwargs": {},
        }


class Server:
    """Answers depend only on the prompt and the session."""

    async def generate(self, index, session):
        random = np.random.default_rng([index, session])
        lengths = random.integers(64, 513), random.integers(64, 2049)
        prompt, response = (random.integers(2, VOCABULARY, length).tolist() for length in lengths)
        return prompt, response, (-random.random(len(response))).tolist(), float(random.integers(3))


def pixels(output, input_ids):
    """As veRL's processor does, it gives each of a prompt's rollouts a tensor of its own: the `vision` workload's."""
    random = np.random.default_rng(output.multi_modal_data["index"])
    patches = int(random.integers(1000, 2501))
    values = torch.from_numpy(_noise()[:patches] + np.float32(random.random()))
    return {"pixel_values": values, "image_grid_thw": torch.tensor([[1, patches, 1]])}


@functools.cache
def _noise():
    return np.random.default_rng(0).standard_normal((2500, 1176), np.float32)


@register("stand_in")
class AgentLoop(AgentLoopBase):
    async def run(self, sampling_params, *, index, session_id, global_steps, **_):
        prompt, response, log_probs, reward = await self.server_manager.generate(index, session_id)
        return AgentLoopOutput(
            prompt_ids=prompt,
            response_ids=response,
            response_mask=[1] * len(response),
            response_logprobs=log_probs,
            multi_modal_data={"images": [], "index": index},
            reward_score=reward,
            num_turns=2,
            metrics={},
            extra_fields={"min_global_steps": global_steps, "max_global_steps": global_steps, "reward_extra_info": {}},
        )


class Remote:
    """What a job asks of an agent-loop worker, through `__ray_call__`, which runs outside its event loop."""

    @staticmethod
    def prepare(worker):
        worker.processor, worker.last_put_at = None, None
        stopwatch.install()
        postprocess = worker._agent_loop_postprocess

        async def noting_the_time(*args, **kwargs):
            await postprocess(*args, **kwargs)
            worker.last_put_at = time.time()

        worker._agent_loop_postprocess = noting_the_time

    @staticmethod
    def add_images(worker):
        worker._compute_multi_modal_inputs = pixels

    @staticmethod
    def last_put_at(worker):
        return worker.last_put_at
