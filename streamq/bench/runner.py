"""Runs each system in a sandboxed subprocess, one after the other, and gathers the figures."""

import contextlib
import importlib.util
import os
import signal
import subprocess
import sys
import tempfile
import time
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

SYSTEM_TIMEOUT_S = 600
_ROOT = Path(__file__).resolve().parents[2]
_PROGRESS_EVERY_S = 1.0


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

    def say(number: int, what: str) -> None:
        console.print(f"[{number}/{len(plan)}, {time.monotonic() - start:3.0f} s] {what}")

    with progress:
        bar = progress.add_task("", total=len(plan))
        for number, (name, chosen) in enumerate(plan.items(), 1):
            progress.update(bar, description=name, completed=number - 1, refresh=True)
            say(number, f"starting {name}: {', '.join(chosen)}")
            _run_system(prefix if SYSTEMS[name].needs_sandbox else [], name, chosen, result, partial(say, number))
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


def _run_system(prefix: list[str], name: str, workloads: list[str], result: Run, say: Callable[[str], None]) -> None:
    temporary = partial(tempfile.TemporaryDirectory, prefix="sqb")
    with temporary() as scratch, temporary(dir=result.settings.directory) as on_disk:
        Path(scratch, disk.DIRECTORY).symlink_to(on_disk)
        figures, log, earlier = Path(scratch, "figures"), Path(scratch, "log"), len(result.figures)
        figures.touch()

        def gather() -> None:
            for line in figures.read_bytes().split(b"\n")[len(result.figures) - earlier : -1]:
                result.figures.append(new := msgspec.json.decode(line, type=Figure))
                say(f"{new.system}: {new.workload}, {new.case}: {new.value:,.2f} {new.unit}")

        settings = msgspec.json.encode(result.settings).decode()
        command = [*prefix, sys.executable, "-m", "streamq.bench.worker", str(figures), name, settings, *workloads]
        if problem := _execute(command, {**environment(), **SYSTEMS[name].environment}, log, gather):
            result.failures[name] = f"{problem}\n{log.read_text(errors='replace')[-3000:]}"
        gather()


def _execute(command: list[str], variables: dict[str, str], log: Path, meanwhile: Callable[[], None]) -> str | None:
    """Runs `command` in the log's directory and says what went wrong, if anything did."""
    with log.open("wb") as output:
        process = subprocess.Popen(
            command, cwd=log.parent, env=variables, stdout=output, stderr=output, start_new_session=True
        )
    try:
        for _ in range(int(SYSTEM_TIMEOUT_S / _PROGRESS_EVERY_S)):
            time.sleep(_PROGRESS_EVERY_S)
            if process.poll() is not None:
                return f"exit status {process.returncode}" if process.returncode else None
            meanwhile()
        return f"no result within {SYSTEM_TIMEOUT_S} s"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
