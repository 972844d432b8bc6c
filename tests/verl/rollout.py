"""Stands in for the LLM server and the model's files, under veRL's real agent-loop worker."""

import asyncio
import json
import time

import numpy as np
import torch
from PIL import Image
from tokenizers import Tokenizer, models
from transformers import BatchFeature, PreTrainedTokenizerFast
from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopOutput, register

from tests.verl import stopwatch

VOCABULARY = 64


def save_model(directory):
    words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(VOCABULARY)}, unk_token="w0"))
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w1", pad_token="w0").save_pretrained(directory)
    (directory / "config.json").write_text(json.dumps({"model_type": "llama", "architectures": ["LlamaForCausalLM"]}))


class Prompts(torch.utils.data.Dataset):
    """With `images`, two prompts in three have one."""

    def __init__(self, count, images):
        self._count, self._images = count, images

    def __len__(self):
        return self._count

    def __getitem__(self, index):
        content = [{"type": "text", "text": f"question {index}"}]
        if self._images and index % 3:
            pixels = np.random.default_rng(index).integers(0, 256, (32 * (index % 3), 64, 3), np.uint8)
            content.append({"type": "image", "image": Image.fromarray(pixels)})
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


class Processor:
    """A vision-language model's, with M-RoPE."""

    def __call__(self, images=None, **_):
        if not images:
            return BatchFeature({})
        pixels = torch.from_numpy(np.array(images[0])).float()
        return BatchFeature(
            {"pixel_values": pixels.view(-1, 48), "image_grid_thw": torch.tensor([[1, len(pixels), 4]])}
        )

    def get_rope_index(self, input_ids, **_):
        return torch.stack([input_ids.cumsum(1) // divisor for divisor in (1, 2, 3)]), None


class Server:
    """Answers depend only on the prompt and the session. A prompt waits until it is `allowed`, so runs repeat."""

    def __init__(self, batch_size, longest):
        self.allowed, self._batch_size, self.longest = 0, batch_size, longest
        self._loop = self._changed = None

    def allow(self, prompts):
        self.allowed = prompts
        if self._loop is not None:
            self._loop.call_soon_threadsafe(self._wake)

    def _wake(self):
        if self._changed is not None:
            self._changed.set()
            self._changed = None

    async def generate(self, index, session):
        self._loop = asyncio.get_running_loop()
        while index >= self.allowed:
            self._changed = self._changed or asyncio.Event()
            await self._changed.wait()
        random = np.random.default_rng([index, session])
        equal = index // self._batch_size == 1  # the second batch's rows are all as long as its padding
        lengths = (100, 28) if equal else (random.integers(64, 513), random.integers(64, self.longest + 1))
        prompt, response = (random.integers(2, VOCABULARY, length).tolist() for length in lengths)
        return prompt, response, (-random.random(len(response))).tolist(), float(random.integers(3))


@register("stand_in")
class AgentLoop(AgentLoopBase):
    async def run(self, sampling_params, *, index, session_id, raw_prompt, global_steps, **_):
        prompt, response, log_probs, reward = await self.server_manager.generate(index, session_id)
        images = [part["image"] for part in raw_prompt[0]["content"] if "image" in part]
        experts = {"routed_experts": np.full((len(prompt) + len(response), 2, 2), index)} if self.processor else {}
        return AgentLoopOutput(
            prompt_ids=prompt,
            response_ids=response,
            response_mask=[1] * len(response),
            response_logprobs=log_probs,
            multi_modal_data={"images": images},
            reward_score=reward,
            num_turns=2,
            metrics={},
            extra_fields={"min_global_steps": global_steps, "max_global_steps": global_steps, "reward_extra_info": {}},
            **experts,
        )


class Remote:
    """What a job asks of an agent-loop worker, through `__ray_call__`, which runs outside its event loop."""

    @staticmethod
    def prepare(worker, multimodal):
        worker.processor, worker.last_put_at = Processor() if multimodal else None, None
        stopwatch.install()
        postprocess = worker._agent_loop_postprocess

        async def noting_the_time(*args, **kwargs):
            await postprocess(*args, **kwargs)
            worker.last_put_at = time.time()

        worker._agent_loop_postprocess = noting_the_time

    @staticmethod
    def allow(worker, prompts):
        worker.llm_client.allow(prompts)

    @staticmethod
    def crash(worker):
        """Forget the prompts that are in flight."""
        for task in list(worker.background_tasks):
            task.get_loop().call_soon_threadsafe(task.cancel)

    @staticmethod
    def last_put_at(worker):
        return worker.last_put_at
