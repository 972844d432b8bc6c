"""What each of the demo's processes does. They share nothing but the streams "rollouts" and "weights"."""

import random
from statistics import fmean

import torch
from rich.progress_bar import ProgressBar
from rich.table import Table

import streamq
from streamq import terminal
from streamq.cli.demo import cipher

ROLLOUT_WORKERS = ["rollout-0", "rollout-1"]
_WORDS_PER_WORKER = 4
GROUP_SIZE = 16
BATCH_SIZE = len(ROLLOUT_WORKERS) * _WORDS_PER_WORKER * GROUP_SIZE
_PROGRESS_LINES = 15
_BAR_WIDTH = 20
_RISE_MIN = 0.05  # an untrained policy's batches differ by about 0.02


def rollout(sq: streamq.sync.Client, name: str, steps: int) -> None:
    """Guesses at a few words with each set of weights that the trainer sends."""
    rng = random.Random(name)
    torch.manual_seed(rng.getrandbits(32))
    rollouts = sq.stream("rollouts")
    with sq.stream("weights").consume(["policy"], task=name, batch_size=1) as updates:
        for step, weights in enumerate(updates):
            for word in rng.sample(cipher.WORDS, _WORDS_PER_WORKER):
                prompt, group = cipher.encrypt(word), f"{name}/{step}/{word}"
                guesses, log_probs = cipher.generate(weights["policy"][0], prompt, GROUP_SIZE)
                rollouts.put_many(
                    [f"{group}/{i}" for i in range(GROUP_SIZE)],
                    {
                        "prompt": [prompt] * GROUP_SIZE,
                        "guess": guesses,
                        "log_probs": log_probs,
                        "answer": [word] * GROUP_SIZE,
                    },
                    tags=[{"group": group}] * GROUP_SIZE,
                )


def reward(sq: streamq.sync.Client, name: str, steps: int) -> None:
    """Adds the field that makes a sample ready for the trainer."""
    rollouts = sq.stream("rollouts")
    with rollouts.consume(["guess", "answer"], task=name, batch_size=_WORDS_PER_WORKER * GROUP_SIZE) as batches:
        for batch in batches:
            scores = [cipher.score(batch["guess"][i], word) for i, word in enumerate(batch["answer"])]
            rollouts.put_many(batch.keys, {"reward": torch.tensor(scores)})


def trainer(sq: streamq.sync.Client, name: str, steps: int) -> None:
    """Steps the optimiser on batches that land in its own buffers, and sends the weights back."""
    policy = cipher.new_policy()
    optimiser = torch.optim.Adam([policy], lr=0.06)
    rollouts, weights = sq.stream("rollouts"), sq.stream("weights")
    buffers = sq.register_buffers([torch.empty(1 << 20, dtype=torch.uint8) for _ in range(2)])
    fields = ["prompt", "guess", "log_probs", "answer", "reward"]
    rewards: list[float] = []

    weights.put("for-step-1", {"policy": policy})
    with rollouts.consume(fields, task=name, batch_size=BATCH_SIZE, into=buffers) as batches:
        for step, batch in enumerate(batches, 1):
            if step < steps:  # sent before the update, so that generation overlaps it, one step off-policy
                weights.put(f"for-step-{step + 1}", {"policy": policy})
            else:
                weights.finish()
                rollouts.finish()
            _update(policy, optimiser, batch)
            rewards.append(batch["reward"].mean().item())
            if step in (1, steps) or step % max(1, steps // _PROGRESS_LINES) == 0:
                terminal.console().print(_progress_line(step, steps, rewards[-1], batch))
    print(_verdict(rewards), flush=True)


def _update(policy: torch.Tensor, optimiser: torch.optim.Optimizer, batch: streamq.sync.Batch) -> None:
    guesses = batch["guess"]
    log_probs = policy.log_softmax(-1)[batch["prompt"].values, guesses.values]
    advantages = cipher.group_advantages(batch["reward"], [tags["group"] for tags in batch.tags])
    optimiser.zero_grad()
    cipher.grpo_loss(
        log_probs, batch["log_probs"].values, advantages.repeat_interleave(guesses.offsets.diff())
    ).backward()
    optimiser.step()


def _progress_line(step: int, steps: int, mean_reward: float, batch: streamq.sync.Batch) -> Table:
    line = Table.grid(padding=(0, 2))
    line.add_row(
        f"step {step:{len(str(steps))}}/{steps}  reward {mean_reward:.2f}",
        ProgressBar(total=1, completed=mean_reward, width=_BAR_WIDTH),
        f"{batch['answer'][0]} read as {cipher.spell(batch['guess'][0])}",
    )
    return line


def _verdict(rewards: list[float]) -> str:
    window = max(1, len(rewards) // 20)
    first, last = fmean(rewards[:window]), fmean(rewards[-window:])
    return f"\nThe reward {'rose' if last - first >= _RISE_MIN else 'went'} from {first:.2f} to {last:.2f}."


ROLES = {"trainer": trainer, "reward": reward} | dict.fromkeys(ROLLOUT_WORKERS, rollout)
