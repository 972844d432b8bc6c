"""Agentic GRPO that survives `kill -9`: a tiny policy learns to follow a trail of hints by calling a tool.

    "prompts" ─► rollout ─► "rollouts" ─► reward ─► reference ─► trainer (DDP) ─► "validation" ─► validation
                    ▲       turn by turn   filters                  │
                    └────────────────── "weights" ◄─────────────────┘

    python examples/agentic_grpo.py runs/first
    python examples/agentic_grpo.py runs/first --resume --ranks 3

Every role is a process, and they share nothing but the streams. The trainer's ranks run this file under torchrun.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import os
import random
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.run as torchrun
from torch.multiprocessing import (
    ProcessExitedException,
    ProcessRaisedException,
    set_forkserver_preload,
    start_processes,
)
from torch.nn.parallel import DistributedDataParallel

import streamq

GROUP_SIZE = 4  # episodes for one prompt
BATCH_SIZE = 4 * GROUP_SIZE  # over all ranks
ACCUMULATION = 2  # batches for one optimiser step
MAX_STALENESS = 2  # optimiser steps between the weights that play an episode and those that learn from it
ROLLOUT_WORKERS = 2
GROUPS_PER_WORKER = 4  # under way at once
CLIP, KL_WEIGHT = 0.2, 0.01
VALIDATION_PROMPTS = range(-100, 0)
GROUPS = {"group_by": "prompt", "group_size": GROUP_SIZE}
TURN_FIELDS = ["observations", "actions", "log_probs"]  # each grows by one item a turn
SAVED_STREAMS = ["prompts", "rollouts", "validation"]  # the weights come from the model's own checkpoint

# The task and the model: replace these with yours.
# An observation below BOXES is a hint to open that box, and any other is a prize. An action below BOXES calls the tool
# to open a box, and any other is the answer, which ends the episode.

BOXES, PRIZES, TURNS_MAX = 2, 2, 6


def trail(prompt: int) -> list[int]:
    """One or two boxes, and then the prize."""
    rng = random.Random(str(prompt))
    return [*rng.sample(range(BOXES), rng.randint(1, 2)), BOXES + rng.randrange(PRIZES)]


def observe(prompt: int, actions: list[int]) -> int:
    """What the agent sees after these calls. Only the right box takes it further."""
    ahead = trail(prompt)
    for action in actions:
        if action == ahead[0] < BOXES:
            ahead.pop(0)
    return ahead[0]


async def call_tool(prompt: int, actions: list[int]) -> int:
    await asyncio.sleep(random.uniform(0, 0.03))  # as a sandbox would, so that episodes end at different times
    return observe(prompt, actions)


def is_over(actions: list[int]) -> bool:
    return len(actions) == TURNS_MAX or any(action >= BOXES for action in actions)


def score(prompt: int, actions: list[int]) -> float:
    """1 for naming the prize after finding it."""
    return float(actions[-1] == observe(prompt, actions[:-1]) >= BOXES)


def new_policy() -> torch.nn.Module:
    """From observations to the log-probabilities of actions. It always starts with the same weights."""
    size = BOXES + PRIZES
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Embedding(size, 16), torch.nn.Linear(16, size), torch.nn.LogSoftmax(-1))


def new_optimiser(policy: torch.nn.Module) -> torch.optim.Optimizer:
    return torch.optim.Adam(policy.parameters(), lr=0.02, eps=1e-4)


def log_probs_of(policy: torch.nn.Module, observations: torch.Tensor, actions: torch.Tensor) -> torch.Tensor:
    return policy(observations).gather(-1, actions[..., None])[..., 0]


# The stages.


class Actor:
    """A rollout worker's copy of the policy, which plays episodes into the stream."""

    def __init__(self, rollouts: streamq.Stream, weights: streamq.Stream) -> None:
        self.rollouts, self.weights = rollouts, weights
        self.policy, self.version = new_policy().requires_grad_(False), -1

    async def catch_up(self, version: int) -> None:
        if self.version < version:
            latest = await self.weights.get(["latest"])
            self.policy.load_state_dict(latest["state"][0])
            self.version = latest.tags[0]["version"]

    async def play_prompts(self, prompts: streamq.Stream) -> None:
        async with prompts.consume(["prompt"], task="rollout") as batches:
            async for batch in batches:
                [prompt] = batch["prompt"]
                keys = [f"{prompt}/{member}" for member in range(GROUP_SIZE)]
                async with self.rollouts.pace(GROUP_SIZE) as version:
                    await self.catch_up(version)
                    # The whole group is created before its prompt is let go, so every checkpoint has one or both.
                    await self.rollouts.put_shared(keys, {"prompt": prompt}, tags={"prompt": prompt}, version=version)
                    await batch.ack()
                    await asyncio.gather(*(self.play(key, prompt, []) for key in keys))

    async def take_over(self, key: str) -> None:
        """Finish an episode that was under way at the checkpoint. If older weights began it, start it again."""
        with contextlib.suppress(streamq.SampleNotFound):  # it went stale meanwhile, and is counted
            episode = await self.rollouts.get([key])
            goes_on = "actions" in episode and episode.chunks("actions")[0][0].version == self.version
            await self.play(key, episode["prompt"][0], episode["actions"][0].tolist() if goes_on else [])

    async def play(self, key: str, prompt: int, actions: list[int]) -> None:
        """Go on from `actions`. With `offset` and `restart`, a turn can never land behind another attempt's."""
        while not is_over(actions):
            observation = torch.tensor([await call_tool(prompt, actions)])
            log_probs = self.policy(observation)[0]
            action = torch.multinomial(log_probs.exp(), 1)
            turn, actions = len(actions), [*actions, int(action)]
            fields = {"observations": observation, "actions": action, "log_probs": log_probs[action]}
            await self.rollouts.append(
                key, fields, offset=turn, restart=turn == 0, seal=is_over(actions), version=self.version
            )


async def rollout(abandoned: list[str]) -> None:
    async with streamq.connect() as sq:
        prompts, rollouts = await sq.stream("prompts"), await sq.stream("rollouts")
        actor = Actor(rollouts, await sq.stream("weights"))
        await actor.catch_up(0)
        await asyncio.gather(*map(actor.take_over, abandoned))
        await asyncio.gather(*(actor.play_prompts(prompts) for _ in range(GROUPS_PER_WORKER)))
        await rollouts.finish()  # every prompt has its group by now, and other workers can still complete theirs


async def reward() -> None:
    """Scores whole groups. One whose rewards are all equal teaches nothing, so it is dropped, as in DAPO."""
    async with streamq.connect() as sq:
        rollouts = await sq.stream("rollouts")
        options = {"task": "reward", "batch_size": BATCH_SIZE, "max_wait": 0.01, **GROUPS}
        async with rollouts.consume(["actions"], **options) as batches:
            async for batch in batches:
                for prompt, rows in batch.groups.items():
                    keys = [batch.keys[row] for row in rows]
                    rewards = torch.tensor([score(prompt, batch["actions"][row].tolist()) for row in rows])
                    if rewards.min() == rewards.max():
                        await rollouts.drop(keys, reason="equal_rewards")  # `pace` lets another prompt in for it
                    else:
                        advantages = (rewards - rewards.mean()) / rewards.std()
                        await rollouts.put_many(keys, {"reward": rewards, "advantage": advantages})


async def reference() -> None:
    """Adds the first policy's log-probabilities. It asks for the reward too, so as to spend nothing on dropped ones."""
    policy = new_policy().requires_grad_(False)
    async with streamq.connect() as sq:
        rollouts = await sq.stream("rollouts")
        options = {"task": "reference", "batch_size": BATCH_SIZE, "max_wait": 0.01}
        async with rollouts.consume(["observations", "actions", "reward"], **options) as batches:
            async for batch in batches:
                log_probs = log_probs_of(policy, batch["observations"].values, batch["actions"].values)
                rows = log_probs.split(batch["actions"].offsets.diff().tolist())
                await rollouts.put_many(batch.keys, {"ref_log_probs": list(rows)})


async def validation() -> None:
    """Plays held-out prompts greedily with each set of weights that it is sent, while training goes on."""
    policy = new_policy().requires_grad_(False)

    async def play(prompt: int) -> float:
        actions = []
        while not is_over(actions):
            actions.append(int(policy(torch.tensor(await call_tool(prompt, actions))).argmax()))
        return score(prompt, actions)

    async with streamq.connect() as sq, (await sq.stream("validation")).consume(["state"], task="validate") as batches:
        async for batch in batches:
            policy.load_state_dict(batch["state"][0])
            scores = await asyncio.gather(*map(play, VALIDATION_PROMPTS))
            say(f"validation of {batch.keys[0]}: {sum(scores) / len(scores):.0%} solved")


# The trainer.


def trainer(sq: streamq.sync.Client, args: argparse.Namespace) -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    rollouts, weights, to_validate = sq.stream("rollouts"), sq.stream("weights"), sq.stream("validation")
    policy, step = new_policy(), 0
    optimiser = new_optimiser(policy)
    if checkpoint := last_checkpoint(args.directory):
        saved = torch.load(checkpoint / "model.pt")
        policy.load_state_dict(saved["policy"])
        optimiser.load_state_dict(saved["optimiser"])
        step = saved["step"]
    model = DistributedDataParallel(policy)

    def save() -> None:
        """Between the barriers, what the ranks have acknowledged is exactly what the model has learnt from."""
        dist.barrier()
        if rank == 0:
            state = {"step": step, "policy": policy.state_dict(), "optimiser": optimiser.state_dict()}
            save_checkpoint(sq, args.directory / f"step-{step}", state)
        dist.barrier()

    with rollouts.consume(
        [*TURN_FIELDS, "ref_log_probs", "reward", "advantage"],
        task="train",
        batch_size=BATCH_SIZE,
        rank=rank,
        world_size=ranks,
        max_staleness=MAX_STALENESS,
        batches_per_version=ACCUMULATION,
        ack="manual",
        **GROUPS,
    ) as stream_of_batches:
        while batches := list(itertools.islice(stream_of_batches, ACCUMULATION)):
            episodes = gather_episodes(batches)
            turns = sum(len(episode["actions"]) for episode in episodes)
            for batch in batches:
                with contextlib.nullcontext() if batch is batches[-1] else model.no_sync():
                    (grpo_loss(model, batch) * ranks / turns).backward()  # DDP divides by the number of ranks
            optimiser.step()
            optimiser.zero_grad()
            step += 1
            for batch in batches:
                batch.ack()

            if rank == 0:
                weights.put("latest", {"state": dict(policy.state_dict())}, tags={"version": step})
                if step % args.save_every == 0:
                    to_validate.put(f"step {step}", {"state": dict(policy.state_dict())})
                (args.directory / f"episodes-{step}.json").write_text(json.dumps(episodes))
                say(f"step {step}: {len(episodes)} episodes, {turns} turns")
            dist.barrier()  # the weights are there before any rank announces their version
            rollouts.advance(step)
            if step % args.save_every == 0:
                save()
    save()
    if rank == 0:
        to_validate.put("the last step", {"state": dict(policy.state_dict())})
        to_validate.finish()


def grpo_loss(model: torch.nn.Module, batch: streamq.sync.Batch) -> torch.Tensor:
    """The clipped policy gradient with a KL penalty, summed over turns. A rank's last batch may be empty."""
    new = log_probs_of(model, batch["observations"].values, batch["actions"].values)
    ratio, to_reference = (new - batch["log_probs"].values).exp(), batch["ref_log_probs"].values - new
    advantages = batch["advantage"].repeat_interleave(batch["actions"].offsets.diff())
    gain = torch.min(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages)
    return (KL_WEIGHT * (to_reference.exp() - to_reference - 1) - gain).sum()


def gather_episodes(batches: list[streamq.sync.Batch]) -> list[dict]:
    """This step's episodes from all ranks, for the log."""
    mine = [
        {"key": key, "versions": [chunk.version for chunk in chunks]}
        | {name: batch[name][row].tolist() for name in batch.fields}
        for batch in batches
        for row, (key, chunks) in enumerate(zip(batch.keys, batch.chunks("actions"), strict=True))
    ]
    shares = [None] * dist.get_world_size()
    dist.all_gather_object(shares, mine)
    return [episode for share in shares for episode in share]


# Saving and resuming the whole job.


def save_checkpoint(sq: streamq.sync.Client, path: Path, state: dict) -> None:
    """`model.pt` appears last, and all at once. So wherever the job is killed, a directory that has it is whole."""
    say(f"saving {path.name}: the streams")
    path.mkdir(exist_ok=True)
    sq.checkpoint(path / "streams", streams=SAVED_STREAMS)
    say(f"saving {path.name}: the model")
    with open(path / "model.tmp", "wb") as file:
        torch.save(state, file)
        file.flush()
        os.fsync(file.fileno())
    (path / "model.tmp").replace(path / "model.pt")
    say(f"saved {path.name}")


def last_checkpoint(directory: Path) -> Path | None:
    whole = (model.parent for model in directory.glob("step-*/model.pt"))
    return max(whole, key=lambda path: int(path.name.removeprefix("step-")), default=None)


def set_up(sq: streamq.sync.Client, args: argparse.Namespace) -> list[str]:
    """Fill the streams, before any role runs. Returns the episodes that were under way at the checkpoint."""
    prompts = sq.stream("prompts", tasks=["rollout"])
    rollouts = sq.stream("rollouts", tasks=["reward", "reference", "train"])
    sq.stream("validation", tasks=["validate"])
    if checkpoint := last_checkpoint(args.directory):
        saved = torch.load(checkpoint / "model.pt")
        sq.restore(checkpoint / "streams", streams=SAVED_STREAMS)
        begun = {str(tags["prompt"]) for tags in rollouts.list_tags().tags.values()}
        prompts.delete(begun)  # any that has its group, and had yet to be acknowledged
    else:
        saved = {"step": 0, "policy": new_policy().state_dict()}
        prompts.put_many(map(str, range(args.prompts)), {"prompt": list(range(args.prompts))})
        prompts.finish()
    for log in args.directory.glob("episodes-*.json"):
        if int(log.stem.removeprefix("episodes-")) > saved["step"]:
            log.unlink()  # that step was lost with the job
    sq.stream("weights", keep=True).put("latest", {"state": dict(saved["policy"])}, tags={"version": saved["step"]})
    rollouts.advance(saved["step"], rewind=True)  # the model says which version this is
    abandoned = list(rollouts.list_abandoned())
    say(f"starting from step {saved['step']} on {args.ranks} ranks, with {len(abandoned)} episodes to take over")
    return abandoned


def report(sq: streamq.sync.Client, directory: Path) -> None:
    """The counts and the drops are part of the checkpoint, so these cover the job from its very start."""
    task = sq.stats()["streams"]["rollouts"]["tasks"]["train"]
    drops = [drop for drop in sq.stream("rollouts").list_drops().drops if drop.task == "train"]
    (directory / "dropped.json").write_text(json.dumps({key: drop.reason for drop in drops for key in drop.keys}))
    say(f"done: {task['acked']} episodes trained, dropped {json.dumps(task['dropped'])}")


# Starting the processes.


def say(line: str) -> None:
    print(line + "\n", end="", flush=True)  # in one write, since many processes print


def run_ranks(ranks: int) -> None:
    """torchrun, for one host. The ranks meet through files, since its TCP store would listen on every interface."""
    with tempfile.TemporaryDirectory() as meeting:
        os.environ.update(MEETING=meeting, GLOO_SOCKET_IFNAME="lo", TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1")
        rendezvous = ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={meeting}/agents"]
        torchrun.main([f"--nproc-per-node={ranks}", "--local-addr=127.0.0.1", *rendezvous, __file__, *sys.argv[1:]])


ROLES = [*["rollout"] * ROLLOUT_WORKERS, "reward", "reference", "validation", "trainer"]


def play_role(index: int, ranks: int, abandoned: list[str]) -> None:
    torch.seed()  # or the workers would all draw the same actions
    if ROLES[index] == "trainer":
        run_ranks(ranks)
    elif ROLES[index] == "rollout":
        asyncio.run(rollout(abandoned[index::ROLLOUT_WORKERS]))
    else:
        asyncio.run({"reward": reward, "reference": reference, "validation": validation}[ROLES[index]]())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path, help="for checkpoints and logs")
    parser.add_argument("--resume", action="store_true", help="go on from the last whole checkpoint, if there is one")
    parser.add_argument("--ranks", type=int, default=2, help="data-parallel ranks")
    parser.add_argument("--prompts", type=int, default=400, help="the size of the data set, for a new job")
    parser.add_argument("--save-every", type=int, default=4, help="steps between checkpoints, and validations")
    args = parser.parse_args()
    if min(args.ranks, args.prompts, args.save_every) < 1:
        parser.error("--ranks, --prompts and --save-every must be at least 1")
    if args.ranks > BATCH_SIZE // GROUP_SIZE:
        parser.error(f"a batch has {BATCH_SIZE // GROUP_SIZE} groups: use no more ranks than that, or raise BATCH_SIZE")

    if dist.is_torchelastic_launched():  # this is a rank
        if "MEETING" not in os.environ:
            parser.error("run this with python and --ranks: it starts torchrun itself")
        rank, store = int(os.environ["RANK"]), dist.FileStore(f"{os.environ['MEETING']}/ranks", args.ranks)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=args.ranks)
        with streamq.sync.connect() as sq:
            trainer(sq, args)
        dist.destroy_process_group()
        return

    if last_checkpoint(args.directory) and not args.resume:
        parser.error(f"{args.directory} has a checkpoint: pass --resume, or name another directory")
    args.directory.mkdir(parents=True, exist_ok=True)
    with streamq.sync.start(memory="256MiB") as sq:
        abandoned = set_up(sq, args)
        os.environ.update(STREAMQ_ADDRESS=sq.address, OMP_NUM_THREADS="1")
        set_forkserver_preload(["streamq.sync", "torch.distributed.run"])  # imported once for all the roles
        try:  # when one process fails, the others are ended
            start_processes(play_role, (args.ranks, abandoned), len(ROLES), daemon=True, start_method="forkserver")
        except (ProcessExitedException, ProcessRaisedException) as error:
            raise SystemExit(f"{ROLES[error.error_index]} failed: {error}") from None
        report(sq, args.directory)


if __name__ == "__main__":
    main()
