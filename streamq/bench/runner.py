"""Runs each system in a sandboxed subprocess, lets them take turns at each workload, and gathers the figures."""

import contextlib
import importlib.util
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable
from datetime import datetime, timezone
from functools import partial
from pathlib import Path

import msgspec
from rich.progress import Progress

from streamq import terminal
from streamq.bench import disk, machine, sandbox
from streamq.bench.results import Figure, Run, Settings
from streamq.bench.systems import SYSTEMS, System
from streamq.bench.workloads import FAMILIES, METHODS

TURN_TIMEOUT_S = 600
_EXIT_TIMEOUT_S = 20
_ROOT = Path(__file__).resolve().parents[2]


def run(systems: list[str], workloads: list[str], settings: Settings) -> Run:
    result, prefix = new_run(settings), sandbox.command_prefix()
    if not settings.device:
        result.left_out = {name: "no device is present" for name in FAMILIES["device"] if name in workloads}
    plan = _plan(systems, [workload for workload in workloads if workload not in result.left_out])
    for name in list(plan):
        if reason := why_not(SYSTEMS[name], bool(prefix)):
            result.left_out[name] = reason
            del plan[name]
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # unwind, so that the running system is ended too
    result.methods = {name: METHODS[name] for chosen in plan.values() for name in chosen if name in METHODS}
    start, console = time.monotonic(), terminal.console(stderr=True)
    # With no thread to refresh it, the bar takes no time from the system that is being measured.
    progress = Progress(console=console, auto_refresh=False, transient=True, disable=not console.is_terminal)
    order = [workload for workload in dict.fromkeys(workloads) if any(workload in own for own in plan.values())]

    def say(number: int, what: str) -> None:
        console.print(f"[{number}/{len(order)}, {time.monotonic() - start:3.0f} s] {what}")

    with progress, contextlib.ExitStack() as stack:
        bar, workers = progress.add_task("", total=len(order)), {}
        for name in plan:
            workers[name] = Worker(name, prefix if SYSTEMS[name].needs_sandbox else [], settings)
            stack.callback(workers[name].close)
        for number, workload in enumerate(order, 1):
            progress.update(bar, description=workload, completed=number - 1, refresh=True)
            taking = [workers[name] for name, own in plan.items() if workload in own and name not in result.failures]
            say(number, f"{workload}: {', '.join(worker.name for worker in taking)}")
            _take_turns(taking, workload, result, partial(say, number))
            for worker in taking:
                if set(plan[worker.name]).isdisjoint(order[number:]):
                    worker.finish()
    result.elapsed_s = round(time.monotonic() - start, 1)
    return result


def new_run(settings: Settings) -> Run:
    started = datetime.now(timezone.utc).isoformat(timespec="seconds")
    return Run(started, settings, machine.hardware(settings.directory), machine.versions())


def why_not(system: System, has_sandbox: bool) -> str | None:
    if missing := [name for name in system.imports if importlib.util.find_spec(name) is None]:
        return f"it needs {' and '.join(missing)}, from the `bench` extra"
    return str(sandbox.NotIsolated()) if system.needs_sandbox and not has_sandbox else None


def environment() -> dict[str, str]:
    """For a child. The user's own settings stay out, or a benchmark could open their engine's directories."""
    # Only a checkout is added: site-packages would then come before the standard library, and backports shadow that.
    checkout = str(_ROOT) if _ROOT.name not in ("site-packages", "dist-packages") else None
    return {name: value for name, value in os.environ.items() if not name.startswith("STREAMQ_")} | {
        "PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), checkout])),
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)]),
    }


def _plan(systems: list[str], workloads: list[str]) -> dict[str, list[str]]:
    """The workloads of each system that has any. `streamq` stands for all of streamq's modules."""
    names = [name for name in SYSTEMS if name in systems or ("streamq" in systems and name.startswith("streamq"))]
    chosen = {name: [workload for workload in SYSTEMS[name].workloads if workload in workloads] for name in names}
    return {name: own for name, own in chosen.items() if own}


class Failed(Exception):
    pass


class Worker:
    """A system's process. It starts at its first turn, in a scratch directory."""

    def __init__(self, name: str, prefix: list[str], settings: Settings) -> None:
        self.name, self._prefix, self._settings = name, prefix, settings
        self._stack = contextlib.ExitStack()
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def is_running(self) -> bool:
        return self._process is not None

    def turn(self, workload: str) -> tuple[list[Figure], bool]:
        """The new figures, and whether the workload is done."""
        process = self._process = self._process or self._start()
        with contextlib.suppress(EOFError, ConnectionError):
            self._channel.send(workload)
            # A system's daemons may inherit the channel, so its end does not tell of the worker's.
            for _ in range(TURN_TIMEOUT_S):
                if self._channel.poll(1):
                    return self._channel.recv()
                if process.poll() is not None:
                    break
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_EXIT_TIMEOUT_S)
        why = f"no result within {TURN_TIMEOUT_S} s" if process.poll() is None else f"exit status {process.returncode}"
        raise Failed(f"{why}\n{self._log.read_text(errors='replace')[-3000:]}")

    def finish(self) -> None:
        if self._process is not None:
            with contextlib.suppress(ConnectionError, subprocess.TimeoutExpired):
                self._channel.send(None)
                self._process.wait(_EXIT_TIMEOUT_S)
        self.close()

    def close(self) -> None:
        if self._process is not None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            self._process = None
        self._stack.close()

    def _start(self) -> subprocess.Popen[bytes]:
        scratch, on_disk = (
            Path(self._stack.enter_context(tempfile.TemporaryDirectory(prefix="sqb", dir=parent)))
            for parent in (None, self._settings.directory)
        )
        (scratch / disk.DIRECTORY).symlink_to(on_disk)
        self._log, (self._channel, theirs) = scratch / "log", multiprocessing.Pipe()
        self._stack.enter_context(self._channel)
        arguments = [str(theirs.fileno()), self.name, msgspec.json.encode(self._settings).decode()]
        with theirs, self._log.open("wb") as output:
            return subprocess.Popen(
                [*self._prefix, sys.executable, "-m", "streamq.bench.worker", *arguments],
                cwd=scratch,
                env={**environment(), **SYSTEMS[self.name].environment},
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )


def _take_turns(workers: list[Worker], workload: str, result: Run, say: Callable[[str], None]) -> None:
    waiting = deque(workers)
    while waiting:
        worker = waiting.popleft()
        if not worker.is_running:
            say(f"starting {worker.name}")
        try:
            figures, done = worker.turn(workload)
        except Failed as failure:
            result.failures[worker.name] = str(failure)
            worker.close()
            continue
        result.figures += figures
        for new in figures:
            say(f"{new.system}: {new.workload}, {new.case}: {new.value:,.2f} {new.unit}")
        if not done:
            waiting.append(worker)
