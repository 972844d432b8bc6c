"""veRL's agent loop on streamq's own API: workers `await put`, and the trainer does `async for` into its buffers.

The agent-loop worker, the agent loop and the advantages are veRL's. So that it runs on a CPU with no download, the
policy is a table of next-token logits, which learns to count.
"""

import argparse
import asyncio
import contextlib
import json
import random
import tempfile
import uuid
from pathlib import Path
from typing import Any

import numpy as np
import ray
import torch
from hydra import compose, initialize_config_module
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast
from verl.experimental.agent_loop import AgentLoopOutput, AgentLoopWorker
from verl.trainer.ppo.core_algos import compute_grpo_outcome_advantage
from verl.workers.rollout.replica import TokenOutput

import streamq
import streamq.integrations.ray

DIGITS = 4
GROUP_SIZE = 8  # responses to a prompt
GROUPS = 2  # in a batch, and in flight in each worker
FIELDS = ["prompts", "responses", "rollout_log_probs", "reward"]


class TableServer:
    """In the place of veRL's `LLMServerClient`."""

    logits: torch.Tensor

    async def generate(self, prompt_ids: list[int], **_: Any) -> TokenOutput:
        tokens, log_probs = prompt_ids[-1:], []
        for _ in range(random.randint(4, 12)):
            row = self.logits[tokens[-1]].log_softmax(0)
            tokens.append(int(row.exp().multinomial(1)))
            log_probs.append(float(row[tokens[-1]]))
        return TokenOutput(token_ids=tokens[1:], log_probs=log_probs)


class StreamingWorker(AgentLoopWorker):
    """A Ray actor. Nobody sends it batches or collects its results."""

    async def run(self) -> None:
        async with streamq.connect() as sq:  # this node's store, found through Ray
            self.rollouts, self.weights = await sq.stream("rollouts"), await sq.stream("weights")
            await asyncio.gather(*(self.make_groups() for _ in range(GROUPS)))

    async def make_groups(self) -> None:
        with contextlib.suppress(streamq.StreamClosed):  # the trainer has finished
            while True:
                async with self.rollouts.pace(GROUP_SIZE) as version:  # waits while it is too far ahead
                    self.llm_client.logits = (await self.weights.get(["policy"]))["logits"][0]
                    uid, prompt = uuid.uuid4().hex, [{"role": "user", "content": str(random.randrange(DIGITS))}]
                    await asyncio.gather(*(self.respond(uid, n, prompt, version) for n in range(GROUP_SIZE)))

    async def respond(self, uid: str, session: int, prompt: list[dict[str, str]], version: int) -> None:
        trace = {"step": version, "sample_index": uid, "rollout_n": session, "validate": False}
        output = await self._run_agent_loop({}, trace, agent_name="single_turn_agent", raw_prompt=prompt)
        fields = {**output.as_dict(), "reward": reward(output)}
        await self.rollouts.put(f"{uid}_{session}", fields, tags={"uid": uid}, version=version)

    async def _agent_loop_postprocess(self, output: AgentLoopOutput, *_: Any, **__: Any) -> AgentLoopOutput:
        return output  # veRL's own would pad it


def reward(output: AgentLoopOutput) -> torch.Tensor:
    """The share of tokens that are one more than the token before."""
    tokens = torch.tensor(output.prompt_ids[-1:] + output.response_ids)
    return (tokens.diff() % DIGITS == 1).float().mean()


def policy_loss(logits: torch.Tensor, batch: streamq.Batch) -> torch.Tensor:
    responses, mask = batch["responses"].values, batch["responses"].mask
    uids = np.array([tags["uid"] for tags in batch.tags])
    advantages, _ = compute_grpo_outcome_advantage(batch["reward"][:, None], mask, uids)
    before = torch.cat([batch["prompts"].values[:, -1:], responses[:, :-1]], 1)
    ratio = (logits.log_softmax(1)[before, responses] - batch["rollout_log_probs"].values).exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)[mask].mean()


async def train(sq: streamq.Client, steps: int) -> None:
    rollouts, weights = await sq.stream("rollouts", tasks=["train"]), await sq.stream("weights", keep=True)
    logits = torch.zeros(DIGITS, DIGITS, requires_grad=True)
    optimizer = torch.optim.Adam([logits], lr=0.3)
    await weights.put("policy", {"logits": logits})
    # On an accelerator, make these with device="npu:0". The next batch lands in one during a step on the other.
    buffers = sq.register_buffers([torch.empty(1 << 20, dtype=torch.uint8) for _ in range(2)])
    async with rollouts.consume(
        FIELDS,
        task="train",
        batch_size=GROUPS * GROUP_SIZE,
        group_by="uid",
        group_size=GROUP_SIZE,
        max_staleness=1,
        layout="padded",
        pad_side={"prompts": "left"},
        into=buffers,
    ) as batches:
        step = 0
        async for batch in batches:
            optimizer.zero_grad()
            policy_loss(logits, batch).backward()
            optimizer.step()
            await weights.put("policy", {"logits": logits})
            await rollouts.advance(step := step + 1)
            print(f"step {step}: {len(batch.groups)} groups, mean reward {batch['reward'].mean():.2f}")
            if step == steps:
                break
    await rollouts.finish()


def make_config(directory: str) -> Any:
    """veRL's default config, for a model that is only a tokenizer of digits."""
    digits = Tokenizer(models.WordLevel({str(digit): digit for digit in range(DIGITS)}, unk_token="0"))
    template = "{{ messages[-1].content }}"
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=digits, eos_token="0", pad_token="0", chat_template=template)
    tokenizer.save_pretrained(directory)
    Path(directory, "config.json").write_text(json.dumps({"model_type": "llama", "architectures": ["LlamaModel"]}))
    with initialize_config_module("verl.trainer.config", version_base=None):
        return compose(
            "ppo_trainer", [f"actor_rollout_ref.model.path={directory}", "actor_rollout_ref.rollout.name=vllm"]
        )


async def main(workers: int, steps: int) -> None:
    with tempfile.TemporaryDirectory() as directory:
        config = make_config(directory)
        async with streamq.integrations.ray.start(memory="64MiB") as sq:  # a store on every node
            actors = [ray.remote(StreamingWorker).remote(config, TableServer()) for _ in range(workers)]
            # If a worker fails, this raises its error.
            await asyncio.gather(train(sq, steps), *(actor.run.remote() for actor in actors))


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=positive, default=2, help="agent-loop workers")
    parser.add_argument("--steps", type=positive, default=20)
    args = parser.parse_args()
    asyncio.run(main(args.workers, args.steps))
