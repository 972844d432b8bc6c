"""Times veRL's training steps on TransferQueue and on streamq. It needs the environment that scripts/test-verl makes.

The job is job.py: veRL's synchronous trainer, with formulas for the LLM server and the model engine.
"""

import argparse
import json
import os
import pickle
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil

from examples.verl_cpu.job import PATIENCE
from streamq.bench import sandbox
from tests.support.processes import RAY_TOKEN, ROOT

SYSTEMS = {"streamq": [sys.executable, "-m", "streamq", "run", "--"], "TransferQueue": []}
ENVIRONMENT = {"RAY_USAGE_STATS_ENABLED": "0", "HF_HUB_OFFLINE": "1", "TQ_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)}
ENVIRONMENT |= {"TQ_SOCKET_POOL_SIZE": "64", "OMP_NUM_THREADS": "1"}
ENVIRONMENT |= PATIENCE | RAY_TOKEN


def run_job(prefix: list[str], module: str, system: str, prompts: int, steps: int, images: bool = False) -> Any:
    """Its report, and the most memory that the machine had in use beyond what it had before."""
    options = {"steps": steps, "prompts": prompts, "images": images, "no_polling": system == "streamq"}
    with tempfile.TemporaryDirectory(prefix="sqb") as scratch:
        report = Path(scratch, "report")
        command = [
            *prefix,
            *SYSTEMS[system],
            sys.executable,
            "-m",
            f"tests.verl.benchmark.{module}",
            json.dumps(options),
            str(report),
        ]
        environment = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"} | ENVIRONMENT
        environment["RAY_TMPDIR"] = scratch
        before = least = psutil.virtual_memory().available
        with (log := Path(scratch, "log")).open("w") as output:
            job = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=output, stderr=output)
            while job.poll() is None:
                least = min(least, psutil.virtual_memory().available)
                time.sleep(0.05)
        if job.returncode:
            sys.exit(f"{system} failed:\n{log.read_text(errors='replace')[-3000:]}")
        return pickle.loads(report.read_bytes()), before - least


def figures(step: dict[str, Any]) -> dict[str, float]:
    in_calls = sum(max(step["calls"][role]) for role in ("trainer", "ranks"))
    return {
        "rollout, until the last trajectory is put, s": step["last_put_at"] - step["began"],
        "from then until the replay buffer returns, ms": 1e3 * (step["sampled"] - step["last_put_at"]),
        "data-plane calls after that, s": in_calls,
        "whole step, s": step["ended"] - step["began"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tests.verl.benchmark", description=__doc__)
    parser.add_argument("--prompts", type=int, default=1024, help="in a step, with 8 rollouts each")
    parser.add_argument("--steps", type=int, default=1, help="the figures are their means")
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=list(SYSTEMS))
    parser.add_argument("--images", action="store_true", help="each prompt has an image of 5 to 12 MB")
    parser.add_argument("--last-group", action="store_true", help="time only the replay buffer, after a straggler")
    args = parser.parse_args()
    if not (prefix := sandbox.command_prefix()):
        parser.error(str(sandbox.NotIsolated()))
    if args.last_group:
        for system in args.systems:
            for buffer, times in run_job(prefix, "last_group", system, args.prompts, 1)[0].items():
                mean, least, most = (1e3 * of(times) for of in (statistics.mean, min, max))
                print(f"{system}, {buffer}: mean {mean:.1f} ms ({least:.1f} to {most:.1f})")
        return
    runs, peaks = {}, {}
    for system in args.systems:
        runs[system], peaks[system] = run_job(prefix, "job", system, args.prompts, args.steps, args.images)
    print(f"| {args.prompts:,} prompts by 8 | {' | '.join(runs)} |\n|{'---|' * (len(runs) + 1)}")
    for name in figures(next(iter(runs.values()))[0]):
        means = [statistics.mean(figures(step)[name] for step in steps) for steps in runs.values()]
        print(f"| {name} | {' | '.join(f'{mean:.4g}' for mean in means)} |")
    print(f"| peak memory of the whole job, GiB | {' | '.join(f'{peak / 2**30:.3g}' for peak in peaks.values())} |")
    losses = [sum(step["loss"] for step in steps) for steps in runs.values()]
    print(f"\nThe loss, which depends on every row: {', '.join(f'{loss:.6g}' for loss in losses)}")
    if max(losses) - min(losses) > 1e-4 * abs(losses[0]):
        sys.exit("the systems gave different results")


if __name__ == "__main__":
    main()
