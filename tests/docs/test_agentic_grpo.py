"""examples/agentic_grpo.py, killed whole with `kill -9` and resumed, trains on every prompt once or says why not."""

import collections
import contextlib
import itertools
import json
import os
import random
import re
import runpy
import signal
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest
import torch

import streamq
from tests import support
from tests.support.processes import PYTHONPATH

EXAMPLE = support.ROOT / "examples/agentic_grpo.py"
PROMPTS, SAVE_EVERY = 280, 2
SEED = int(os.environ.get("AGENTIC_GRPO_SEED", 0))


@pytest.fixture(scope="module")
def example():
    return SimpleNamespace(**runpy.run_path(str(EXAMPLE)))


def kill_all(job):
    """torchrun gives each rank a session of its own, so they are found as descendants."""
    processes = [job, *job.children(recursive=True)]
    for number in (signal.SIGSTOP, signal.SIGKILL):  # all stop first, so that none tidies up after another's death
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)
    support.eventually_sync(lambda: not any(support.is_alive(process.pid) for process in processes))


def addresses(job):
    """Of every IP socket that the job has."""
    found = set()
    for process in [job, *job.children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            found.update(socket.laddr.ip for socket in process.net_connections())
    return found


def run(directory, ranks, kill_at=None):
    """The job's output, up to the line that `kill_at` matches, or to its end."""
    command = [sys.executable, EXAMPLE, directory / "run", "--resume", "--ranks", ranks]
    command += ["--prompts", PROMPTS, "--save-every", SAVE_EVERY]
    env, output = {**os.environ, "PYTHONPATH": PYTHONPATH, "TMPDIR": str(directory)}, ""
    options = {"env": env, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with psutil.Popen(list(map(str, command)), **options) as job:
        try:
            for line in job.stdout:
                output += line
                print(line, end="")
                if line.startswith("validation"):
                    assert addresses(job) <= {"127.0.0.1", "::1"}
                if kill_at and re.match(kill_at, line):
                    return output
            assert (job.wait(), kill_at) == (0, None)
            return output
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                kill_all(job)


def turns_saved(checkpoint):
    """The actions of each episode that the checkpoint holds, finished or not, each with its version."""
    with streamq.sync.start(memory="64MiB") as sq:
        sq.restore(checkpoint / "streams")
        rollouts = sq.stream("rollouts")
        episodes = (rollouts.get([key]) for key in rollouts.list_tags().tags)
        return {
            each.keys[0]: [
                *zip(each["actions"][0].tolist(), (c.version for c in each.chunks("actions")[0]), strict=True)
            ]
            for each in episodes
            if "actions" in each
        }


def check_episode(example, episode, policies):
    """It is one game from its first turn to its last, and each turn was played by the weights that it names."""
    prompt, actions = int(episode["key"].partition("/")[0]), episode["actions"]
    assert episode["observations"] == [example.observe(prompt, actions[:turn]) for turn in range(len(actions))]
    assert example.is_over(actions) and not example.is_over(actions[:-1])
    assert episode["reward"] == example.score(prompt, actions)
    assert episode["versions"] == sorted(episode["versions"])
    assert len(policies) - 1 - example.MAX_STALENESS <= episode["versions"][0]
    turns = list(zip(episode["versions"], episode["observations"], actions, strict=True))
    assert episode["log_probs"] == pytest.approx([policies[v][seen][did] for v, seen, did in turns], abs=1e-3)
    assert episode["ref_log_probs"] == pytest.approx([policies[0][seen][did] for _, seen, did in turns], abs=1e-3)


def train_again(example, history):
    """The weights that one process gets from these steps, with no stream, ranks or accumulation."""
    policy, policies = example.new_policy(), []
    optimiser = example.new_optimiser(policy)
    for episodes in history:
        policies.append(policy(torch.arange(example.BOXES + example.PRIZES)).tolist())
        for episode in episodes:
            check_episode(example, episode, policies)
        batch = {"advantage": torch.tensor([episode["advantage"] for episode in episodes])}
        offsets = torch.tensor([0, *itertools.accumulate(len(episode["actions"]) for episode in episodes)])
        for name in [*example.TURN_FIELDS, "ref_log_probs"]:
            values = torch.tensor([item for episode in episodes for item in episode[name]])
            batch[name] = SimpleNamespace(values=values, offsets=offsets)
        (example.grpo_loss(policy, batch) / offsets[-1]).backward()
        optimiser.step()
        optimiser.zero_grad()
    return policy.state_dict()


def test_a_job_that_is_killed_and_resumed_accounts_for_every_prompt(example, tmp_path):
    rng, directory, start, saved = random.Random(SEED), tmp_path / "run", 0, {}
    moments = ["the streams", "the model", "a step"]
    rng.shuffle(moments)
    for ranks, moment in zip([1, 2, 1], moments, strict=True):
        step = start + SAVE_EVERY * (rng.randint(1, 2) if start else 2)
        line = f"step {step + rng.randint(-1, 0)}:" if moment == "a step" else f"saving step-{step}: {moment}"
        pipe = directory / f"step-{step}/model.tmp"
        pipe.parent.mkdir(parents=True, exist_ok=True)
        os.mkfifo(pipe)  # opening it blocks, so however late the kill is, this checkpoint is never whole
        assert f"starting from step {start} on {ranks} ranks" in run(tmp_path, ranks, kill_at=line)
        pipe.unlink()
        start = step - SAVE_EVERY
        saved[start] = turns_saved(directory / f"step-{start}")
    output = run(tmp_path, 3)
    assert f"starting from step {start} on 3 ranks" in output

    final = torch.load(example.last_checkpoint(directory) / "model.pt")
    history = [json.loads((directory / f"episodes-{step + 1}.json").read_text()) for step in range(final["step"])]
    assert len(list(directory.glob("episodes-*"))) == len(history)
    trained = [episode for episodes in history for episode in episodes]
    dropped = json.loads((directory / "dropped.json").read_text())
    keys = [f"{prompt}/{member}" for prompt in range(PROMPTS) for member in range(example.GROUP_SIZE)]
    assert sorted([*(episode["key"] for episode in trained), *dropped]) == sorted(keys)
    assert set(collections.Counter(key.partition("/")[0] for key in dropped).values()) == {example.GROUP_SIZE}
    count, reasons = re.search(r"^done: (\d+) episodes trained, dropped (.*)", output, re.M).groups()
    assert (int(count), json.loads(reasons)) == (len(trained), collections.Counter(dropped.values()))
    assert "equal_rewards" in dropped.values() and set(dropped.values()) <= {"equal_rewards", "stale", "abandoned"}
    assert {len(episodes) for episodes in history[:-1]} == {example.BATCH_SIZE * example.ACCUMULATION}

    # So the model has learnt from exactly these episodes, in this order.
    torch.testing.assert_close(train_again(example, history), final["policy"], atol=1e-3, rtol=0)
    assert int(re.search(r"^validation of the last step: (\d+)%", output, re.M)[1]) > 90

    # What an episode had at a checkpoint is either all kept, or all replaced by turns of later weights.
    for step, episodes in saved.items():
        for episode in (each for each in trained if each["key"] in episodes):
            turns, before = [*zip(episode["actions"], episode["versions"], strict=True)], episodes[episode["key"]]
            assert turns[: len(before)] == before or before[0][1] < step <= turns[0][1]


async def test_episodes_from_a_checkpoint_go_on_or_start_again(example, sq, tmp_path, monkeypatch):
    """A kill leaves these states only by chance."""
    prompts = await sq.stream("prompts", tasks=["rollout"])
    rollouts = await sq.stream("rollouts", tasks=["reward", "reference", "train"])
    await sq.stream("validation", tasks=["validate"])
    await prompts.put_many(["0", "1"], {"prompt": [0, 1]})  # prompt 0 has its group, and is not yet acknowledged
    await prompts.finish()
    await rollouts.advance(3)
    await rollouts.put_shared([f"0/{member}" for member in range(4)], {"prompt": 0}, tags={"prompt": 0}, version=2)
    turn = {"observations": torch.tensor([0]), "actions": torch.tensor([0]), "log_probs": torch.tensor([9.0])}
    await rollouts.append("0/1", turn, version=2)
    await rollouts.append("0/2", turn, version=3)
    await rollouts.append("0/3", turn, version=2, seal=True)
    options = {"task": "reward", "batch_size": 8, **example.GROUPS}
    async with rollouts.consume(["actions", "log_probs"], **options):
        with streamq.sync.connect(sq.address) as blocking:
            state = {"step": 3, "policy": example.new_policy().state_dict()}
            example.save_checkpoint(blocking, tmp_path / "step-3", state)

    with streamq.sync.start(memory="64MiB") as resumed:
        monkeypatch.setenv("STREAMQ_ADDRESS", resumed.address)
        abandoned = example.set_up(resumed, SimpleNamespace(directory=tmp_path, ranks=1))
        assert abandoned == ["0/0", "0/1", "0/2"]
        with resumed.stream("rollouts").consume(["actions", "log_probs"], max_staleness=1, **options) as batches:
            await example.rollout(abandoned)
            [(keys, log_probs)] = [(batch.keys, batch["log_probs"]) for batch in batches]
    assert sorted(keys) == [f"{prompt}/{member}" for prompt in range(2) for member in range(4)]
    assert sorted(key for key, row in zip(keys, log_probs, strict=True) if row[0] == 9) == ["0/2", "0/3"]
