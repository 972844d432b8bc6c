"""`streamq demo`: a whole GRPO loop in separate processes, with a policy small enough to need no download."""

import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from typing import Any

import click
import torch

import streamq
from streamq.cli.demo.roles import ROLES, ROLLOUT_WORKERS


def run(steps: int) -> None:
    """Trains and prints progress. Call it from the main thread. Raises `ClickException` if a process dies."""
    started_s = time.monotonic()
    click.echo("A tiny policy learns to read a cipher by GRPO. Its reward is the share of letters that it gets right.")
    with streamq.sync.start(memory="256MiB") as sq:
        sq.stream("rollouts", tasks=["reward", "trainer"])
        sq.stream("weights", tasks=ROLLOUT_WORKERS)
        with _role_processes(sq.address, steps) as processes:
            click.echo(f"Starting {', '.join(f'{process.name} (pid {process.pid})' for process in processes)}\n")
            _join(processes)
        for name, counters in sq.stats()["streams"].items():
            click.echo(_describe_stream(name, counters))
    click.echo(f"Done in {time.monotonic() - started_s:.0f} s.")


@contextmanager
def _role_processes(address: str, steps: int) -> Iterator[list[BaseProcess]]:
    """One process per role, none of which outlives the block."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "streamq.sync"])  # torch is imported once for all the roles
    processes: list[BaseProcess] = []
    try:
        # Children inherit the ignored signal, so Ctrl-C interrupts this process alone, even while they import.
        handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
        try:
            for name in ROLES:
                process = context.Process(target=_play_role, args=(name, address, steps), name=name)
                process.start()
                processes.append(process)
        finally:
            signal.signal(signal.SIGINT, handler)
        yield processes
    finally:
        for child in processes:
            child.kill()
        for child in processes:
            child.join()


def _play_role(name: str, address: str, steps: int) -> None:
    torch.set_num_threads(1)
    try:
        with streamq.sync.connect(address) as sq:
            ROLES[name](sq, name, steps)
    except streamq.StreamqError as error:
        sys.exit(f"{name}: {error}")
    except BrokenPipeError:  # as in `streamq demo | head`
        os._exit(1)


def _join(processes: list[BaseProcess]) -> None:
    """Waits for all to end, or for the first to fail."""
    running: dict[Any, BaseProcess] = {process.sentinel: process for process in processes}
    while running:
        process = running.pop(wait(list(running))[0])
        process.join()
        if code := process.exitcode:
            cause = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
            raise click.ClickException(f"the {process.name} process {cause}")


def _describe_stream(name: str, counters: dict[str, Any]) -> str:
    return (
        f"Stream {name!r}: {counters['samples_written']:,} sample writes, {counters['bytes_written'] / 1e6:.1f} MB"
        f" in {counters['units_written']:,} units, {counters['samples_per_unit']:.1f} samples per unit."
    )
