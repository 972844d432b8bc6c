"""What the benchmarks need to know of this host."""

import contextlib
import os
import platform
import re
import subprocess
import time
from importlib import metadata
from pathlib import Path
from typing import Any

_PACKAGES = ["streamq", "torch", "torch_npu", "numpy", "tensordict", "transferqueue", "ray", "openyuanrong-datasystem"]


def hardware(directory: str) -> dict[str, Any]:
    mounts = [line.split()[:3] for line in Path("/proc/mounts").read_text(errors="replace").splitlines()]
    holding = [mount for mount in reversed(mounts) if Path(directory).is_relative_to(mount[1])]
    device, _, kind = max(holding, key=lambda mount: len(mount[1]), default=["unknown"] * 3)
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return {
        "cpu": model[1] if model else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "memory_bytes": os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
        "disk": f"{kind} on {device}",
        "platform": platform.platform(),
        "load_at_start": round(os.getloadavg()[0], 2),
    }


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def physical_cores() -> int:
    lists = Path("/sys/devices/system/cpu").glob("cpu[0-9]*/topology/thread_siblings_list")
    return len({siblings.read_text() for siblings in lists}) or 1


def cpu_s(pid: int) -> float:
    """Of another process, by the clock that `clock_getcpuclockid` would name."""
    return time.clock_gettime(~pid << 3 | 2)


def link_bytes() -> tuple[int, int]:
    """What this host has received and sent, loopback aside."""
    rows = [line.replace(":", " ").split() for line in Path("/proc/net/dev").read_text().splitlines()[2:]]
    links = [row for row in rows if row[0] != "lo"]
    return sum(int(row[1]) for row in links), sum(int(row[9]) for row in links)


def ip(*lines: str, enter: tuple[str, ...] = ()) -> str:
    """Runs commands of `ip`, behind the prefix `enter`."""
    environment = os.environ | {"PATH": f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin"}
    command = [*enter, "ip", "-brief", "-batch", "-"]
    return subprocess.check_output(command, input="\n".join(lines), text=True, env=environment)
