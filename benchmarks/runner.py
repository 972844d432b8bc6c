"""Runs each system in a sandboxed subprocess, one after the other, and gathers the figures."""

import contextlib
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
from datetime import datetime, timezone
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import msgspec
import psutil

from benchmarks import disk, sandbox
from benchmarks.results import Figure, Run, Settings
from benchmarks.systems import SYSTEMS
from benchmarks.workloads import FAMILIES, METHODS

ROOT = Path(__file__).resolve().parent.parent
PACKAGES = ["streamq", "torch", "torch_npu", "numpy", "tensordict", "transferqueue", "ray", "openyuanrong-datasystem"]
SYSTEM_TIMEOUT_S = 600


def run(systems: list[str], workloads: list[str], settings: Settings) -> Run:
    left_out = (
        {} if settings.device else {name: "no device is present" for name in FAMILIES["device"] if name in workloads}
    )
    plan = _plan(systems, [workload for workload in workloads if workload not in left_out])
    prefix = sandbox.command_prefix()
    if not prefix and any(SYSTEMS[name].needs_sandbox for name in plan):
        raise sandbox.NotIsolated
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # unwind, so that the running system is ended too
    result = new_run(settings)
    result.left_out = left_out
    result.methods = {name: METHODS[name] for chosen in plan.values() for name in chosen if name in METHODS}
    start = time.monotonic()
    for name, chosen in plan.items():
        print(f"[{time.monotonic() - start:3.0f} s] {name}: {', '.join(chosen)}", file=sys.stderr)
        _run_system(prefix if SYSTEMS[name].needs_sandbox else [], name, chosen, result)
    result.elapsed_s = round(time.monotonic() - start, 1)
    return result


def new_run(settings: Settings) -> Run:
    return Run(datetime.now(timezone.utc).isoformat(timespec="seconds"), settings, _hardware(settings), _versions())


def _plan(systems: list[str], workloads: list[str]) -> dict[str, list[str]]:
    """The workloads of each system that has any. `streamq` stands for all of streamq's modules."""
    names = [name for name in SYSTEMS if name in systems or ("streamq" in systems and name.startswith("streamq"))]
    chosen = {name: [workload for workload in SYSTEMS[name].workloads if workload in workloads] for name in names}
    return {name: own for name, own in chosen.items() if own}


def _run_system(prefix: list[str], name: str, workloads: list[str], result: Run) -> None:
    temporary = partial(tempfile.TemporaryDirectory, prefix="sqb")
    with temporary() as scratch, temporary(dir=result.settings.directory) as on_disk:
        Path(scratch, disk.DIRECTORY).symlink_to(on_disk)
        figures, log = Path(scratch, "figures"), Path(scratch, "log")
        figures.touch()
        settings = msgspec.json.encode(result.settings).decode()
        command = [*prefix, sys.executable, "-m", "benchmarks.worker", str(figures), name, settings, *workloads]
        if problem := _execute(command, SYSTEMS[name].environment, log):
            result.failures[name] = f"{problem}\n{log.read_text(errors='replace')[-3000:]}"
        result.figures += [msgspec.json.decode(line, type=Figure) for line in figures.read_bytes().splitlines()]


def _execute(command: list[str], settings: dict[str, str], log: Path) -> str | None:
    """Runs `command` in the log's directory and says what went wrong, if anything did."""
    environment = os.environ | settings
    environment |= {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)]),
    }
    with log.open("wb") as output:
        process = subprocess.Popen(
            command, cwd=log.parent, env=environment, stdout=output, stderr=output, start_new_session=True
        )
    try:
        status = process.wait(SYSTEM_TIMEOUT_S)
        return f"exit status {status}" if status else None
    except subprocess.TimeoutExpired:
        return f"no result within {SYSTEM_TIMEOUT_S} s"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _hardware(settings: Settings) -> dict[str, Any]:
    mounts = [
        mount for mount in psutil.disk_partitions(all=True) if Path(settings.directory).is_relative_to(mount.mountpoint)
    ]
    mount = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return {
        "cpu": next(models, platform.machine()),
        "cores": len(os.sched_getaffinity(0)),
        "memory_bytes": psutil.virtual_memory().total,
        "disk": mount and f"{mount.fstype} on {mount.device}",
        "platform": platform.platform(),
        "load_at_start": round(os.getloadavg()[0], 2),
    }


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        describe = ["git", "describe", "--always", "--dirty"]
        versions["commit"] = subprocess.check_output(describe, cwd=ROOT, text=True, stderr=subprocess.DEVNULL).strip()
    return versions
