"""GRPO on a CPU: a language model learns to write glowing film reviews.

    rollout-0, rollout-1 ── tokens, log_probs, text ──► "rollouts" ──► trainer ──► "weights" ──► rollout-0, rollout-1
                            reward ◄── text ── reward ──►

Every role is a process, and they share nothing but the two streams. Needs `pip install 'streamq[examples]'`.
"""

import argparse
import contextlib
import itertools
import random
import time
from collections.abc import Callable

import torch
import transformers
from torch.multiprocessing import (
    ProcessExitedException,
    ProcessRaisedException,
    set_forkserver_preload,
    start_processes,
)

import streamq

ROLLOUT_WORKERS = ["rollout-0", "rollout-1"]
REWARD_MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
PROMPTS = ["The movie was", "I thought the plot was", "The acting was", "The ending felt", "The script was"]
GROUP_SIZE = 8  # responses to one prompt
MAX_STALENESS = 1  # optimiser steps between the weights that write a response and those that learn from it
NEW_TOKENS = 12
CLIP = 0.2


def rollout(sq: streamq.sync.Client, name: str, args: argparse.Namespace) -> None:
    """Writes a group of responses whenever the trainer has room for one, with the trainer's latest weights."""
    model, tokenizer = load_policy(args.model).requires_grad_(False), load_tokenizer(args.model)
    parameters = dict(model.named_parameters())
    rollouts, weights, loaded = sq.stream("rollouts"), sq.stream("weights"), 0
    with contextlib.suppress(streamq.StreamClosed):  # the trainer has finished
        for number in itertools.count():
            with rollouts.pace(GROUP_SIZE) as version:
                if version > loaded:
                    loaded = load_weights(weights, parameters)
                group = f"{name}/{number}"
                keys = [f"{group}/{i}" for i in range(GROUP_SIZE)]
                columns = generate(model, tokenizer, random.choice(PROMPTS))
                rollouts.put_many(keys, columns, tags={"group": group}, version=loaded)


def load_weights(weights: streamq.sync.Stream, parameters: dict[str, torch.Tensor]) -> int:
    latest = weights.get(["latest"], copy=False)
    for name, value in latest["parameters"][0].items():
        parameters[name].copy_(value)
    return latest.tags[0]["version"]


def reward(sq: streamq.sync.Client, name: str, args: argparse.Namespace) -> None:
    """Adds a field to each sample: the log-odds that its text is positive, by a sentiment classifier."""
    judge = transformers.AutoModelForSequenceClassification.from_pretrained(args.reward_model).requires_grad_(False)
    tokenizer = load_tokenizer(args.reward_model)
    rollouts = sq.stream("rollouts")
    with rollouts.consume(["text"], task=name, batch_size=GROUP_SIZE) as batches:
        for batch in batches:
            logits = judge(**tokenizer(batch["text"], padding=True, return_tensors="pt")).logits
            rollouts.put_many(batch.keys, {"reward": logits[:, 1] - logits[:, 0]})


def trainer(sq: streamq.sync.Client, name: str, args: argparse.Namespace) -> None:
    """Steps the optimiser on whole, fresh groups that land in its own buffers, and sends the weights back."""
    model = load_policy(args.model)
    optimiser = torch.optim.Adam(model.parameters(), lr=args.lr, fused=True)
    rollouts, weights = sq.stream("rollouts"), sq.stream("weights")
    buffers = sq.register_buffers([torch.empty(1 << 20, dtype=torch.uint8) for _ in range(2)])
    fields, batch_size = ["tokens", "log_probs", "text", "reward"], GROUP_SIZE * len(ROLLOUT_WORKERS)
    rewards, started_s = [], time.monotonic()

    with rollouts.consume(
        fields,
        task=name,
        batch_size=batch_size,
        group_by="group",
        group_size=GROUP_SIZE,
        max_staleness=MAX_STALENESS,
        into=buffers,
    ) as batches:
        for step, batch in enumerate(itertools.islice(batches, args.steps), 1):
            grpo_loss(model, batch).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimiser.step()
            optimiser.zero_grad()
            if step < args.steps:
                weights.put("latest", {"parameters": dict(model.named_parameters())}, tags={"version": step})
                rollouts.advance(step)
            rewards.append(batch["reward"].mean().item())
            elapsed_s = time.monotonic() - started_s
            print(f"step {step:3}  {elapsed_s:4.0f} s  reward {rewards[-1]:+.2f}  {batch['text'][0]!r}", flush=True)
    rollouts.finish()
    fifths = torch.tensor(rewards).tensor_split(min(5, len(rewards)))
    print("mean reward through the run:", " -> ".join(f"{part.mean():+.2f}" for part in fifths))


def load_policy(name: str) -> transformers.PreTrainedModel:
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def load_tokenizer(name: str) -> transformers.PreTrainedTokenizerBase:
    return transformers.AutoTokenizer.from_pretrained(name)


def generate(model: transformers.PreTrainedModel, tokenizer: transformers.PreTrainedTokenizerBase, prompt: str) -> dict:
    """A group of responses to one prompt, as columns. Each row stops at its own end-of-text token."""
    inputs, eos = tokenizer([prompt] * GROUP_SIZE, return_tensors="pt"), tokenizer.eos_token_id
    out = model.generate(
        **inputs,
        do_sample=True,
        max_new_tokens=NEW_TOKENS,
        pad_token_id=eos,
        return_dict_in_generate=True,
        output_logits=True,
    )
    start = inputs.input_ids.shape[1]
    responses = out.sequences[:, start:]
    log_probs = token_log_probs(torch.stack(out.logits, 1), responses)
    lengths = [row.index(eos) + 1 if eos in row else len(row) for row in responses.tolist()]
    return {
        "tokens": [row[: start + n] for row, n in zip(out.sequences, lengths, strict=True)],
        "log_probs": [row[:n] for row, n in zip(log_probs, lengths, strict=True)],
        "text": tokenizer.batch_decode(out.sequences, skip_special_tokens=True),
    }


def token_log_probs(logits: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    return logits.log_softmax(-1).gather(-1, tokens[..., None])[..., 0]


def group_advantages(rewards: torch.Tensor, groups: dict[str, list[int]]) -> torch.Tensor:
    """How much better each response is than the others to its prompt."""
    advantages = torch.empty_like(rewards)
    for rows in groups.values():
        advantages[rows] = (rewards[rows] - rewards[rows].mean()) / (rewards[rows].std() + 1e-2)
    return advantages


def grpo_loss(model: transformers.PreTrainedModel, batch: streamq.sync.Batch) -> torch.Tensor:
    """The clipped policy-gradient loss, averaged over response tokens."""
    tokens, old = batch["tokens"].padded(), batch["log_probs"]
    ends, lengths = batch["tokens"].offsets.diff()[:, None], old.offsets.diff()
    position = torch.arange(1, tokens.shape[1])
    is_response = (position >= ends - lengths[:, None]) & (position < ends)
    new = token_log_probs(model(tokens[:, :-1]).logits[is_response], tokens[:, 1:][is_response])
    ratio = (new - old.values).exp()
    advantages = group_advantages(batch["reward"], batch.groups).repeat_interleave(lengths)
    return -torch.min(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages).mean()


ROLES: dict[str, Callable] = {"trainer": trainer, "reward": reward} | dict.fromkeys(ROLLOUT_WORKERS, rollout)


def play_role(index: int, address: str, args: argparse.Namespace) -> None:
    name = list(ROLES)[index]
    random.seed(f"{name}/{args.seed}")
    torch.manual_seed(random.getrandbits(32))
    torch.set_num_threads(max(1, torch.get_num_threads() // len(ROLES)))
    transformers.logging.disable_progress_bar()
    with streamq.sync.connect(address) as sq:
        ROLES[name](sq, name, args)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a causal language model")
    parser.add_argument("--reward-model", default=REWARD_MODEL, help="a classifier of NEGATIVE and POSITIVE")
    parser.add_argument("--steps", type=int, default=15, help="optimiser steps")
    parser.add_argument("--lr", type=float, default=5e-5, help="learning rate")
    parser.add_argument("--memory", default="2GiB", help="the engine's budget: at least three copies of the weights")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")

    with streamq.sync.start(memory=args.memory) as sq:
        sq.stream("rollouts", tasks=["reward", "trainer"])
        sq.stream("weights", keep=True)
        set_forkserver_preload(["streamq.sync", "transformers.modeling_utils"])  # imported once for all the roles
        try:  # when one process fails, the others are ended
            start_processes(play_role, (sq.address, args), len(ROLES), daemon=True, start_method="forkserver")
        except (ProcessExitedException, ProcessRaisedException) as error:
            raise SystemExit(f"{list(ROLES)[error.error_index]} failed: {error}") from None
        streams = sq.stats()["streams"]
        print("dropped by the trainer:", streams["rollouts"]["tasks"]["trainer"]["dropped"] or "nothing")
        for name, stream in streams.items():
            print(f"{name}: {stream['samples_written']} sample writes, {stream['bytes_written'] / 1e6:,.1f} MB")


if __name__ == "__main__":
    main()
