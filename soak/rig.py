"""The cluster under test: four hosts, of which the last has no node, and the processes on them."""

import contextlib
import os
import random
import secrets
import shutil
import signal
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from soak.checker import Checker
from soak.disks import Disk, mounted, unshare_mounts
from soak.events import Line
from soak.job.board import Board
from soak.job.rollouts import Rollouts
from soak.job.stages import Driver, Rank, Rewards
from soak.plan import NODE_TIMEOUT_S, NODES, STREAMS, Counters, Settings
from soak.processes import Process
from soak.workers import PRODUCERS, Worker
from tests.support.hosts import Host, network

PORT, BULK_PORT = 7700, 7701
_MEMORY, _SPILL_LIMIT = "6MiB", "32MiB"
_DISK_BYTES = {"spill": 64 << 20, "data": 256 << 20}
JOB_ROLES = "rollout", "reward", "rank", "driver"
_RANK_HOSTS = 2, 3, 0
_LEASED = {"ack": "manual", "lease_timeout": 2 * NODE_TIMEOUT_S}
# The task, the host, whether it is spared, and how it consumes. "audit" has only one, to build backlogs.
_CONSUMERS: list[tuple[str, int, bool, dict[str, Any]]] = [
    ("score", 1, True, {"ack": "manual"}),
    ("score", 2, False, _LEASED),
    ("train", 0, False, {"ack": "manual", "copy": False}),
    ("train", 2, True, {**_LEASED, "slots": 2}),
    ("train", 3, False, {"ack": "manual", "prefetch": 2}),
    ("audit", 1, False, {"stalls": True}),
]


class Rig:
    def __init__(self, settings: Settings, hosts: list[Host], disks: dict[str, Disk], directory: Path) -> None:
        self.settings, self.hosts, self.disks = settings, hosts, disks
        self.line, self.checker = Line(), Checker()
        self.processes: list[Process] = []
        self.logs: list[Path] = []
        self.started_at = time.monotonic()
        self._directory = directory
        self._address = f"tcp://{hosts[0].ip}:{PORT}"
        self._counters = {stream: Counters() for stream in STREAMS}
        self._job_numbers = Counters()
        self._seeds = random.Random(settings.seed)

    def having(self, *roles: str) -> list[Process]:
        return [process for process in self.processes if process.role in roles]

    def hear(self) -> None:
        for event in self.line.received():
            self.checker.apply(event)

    def start(self, process: Process) -> None:
        self.hear()  # a scorer takes over from what its predecessor has said
        self._seeds.random()
        process.start()

    def ended(self, node: Process) -> None:
        """It was killed, or has said that its drain left something behind."""
        self.hear()
        self.checker.catalog_died() if node.role == "catalog" else self.checker.store_died()

    def start_nodes(self) -> None:
        for index, host in enumerate(self.hosts[:NODES]):
            role = "store" if index else "catalog"
            self._add(f"{role}-{host.name}", role, host, partial(self._serve, host, role), spared=index == 1)
        self._add_worker("observer", "observer", self.hosts[0], Worker.observe)

    def start_workers(self) -> None:
        self.started_at = time.monotonic()
        for index, host in enumerate(self.hosts[:PRODUCERS]):
            self._add_worker(f"producer-{host.name}", "producer", host, Worker.produce, spared=index == 2)
        for task, index, spared, options in _CONSUMERS:
            host = self.hosts[index]
            self._add_worker(f"{task}-{host.name}", "consumer", host, partial(self._consume, task, options), spared)
        shutil.rmtree(self._directory / "checkpoints", ignore_errors=True)
        self._start_job(Board(self.checker.job.world_size, 0), None)

    def kill_job(self) -> None:
        for process in self.having(*JOB_ROLES):
            process.kill()
            self.processes.remove(process)

    def resume_job(self, world_size: int, restores: bool) -> None:
        """With the last checkpoint's model. If there is none, the stream can only be rewound."""
        self.hear()
        saved = self.checker.job.saved
        path = saved.path if saved and restores else None
        self.checker.job.resume(world_size, restores=path is not None)
        self._start_job(Board(world_size, saved.version if saved else 0), path)

    def _start_job(self, board: Board, checkpoint: str | None) -> None:
        def add(role: str, index: int, host: int, make: Callable[[Worker], Any], spared: bool = False) -> None:
            self._add_worker(f"job-{role}-{index}", role, self.hosts[host], lambda worker: make(worker).run(), spared)

        add("driver", 0, 0, partial(Driver, board=board, checkpoint=checkpoint))
        for index, host in enumerate((1, 3)):
            add("rollout", index, host, partial(Rollouts, board=board, numbers=self._job_numbers), spared=index == 1)
            add("reward", index, host, partial(Rewards, board=board), spared=index == 0)
        for rank, host in enumerate(_RANK_HOSTS[: board.world_size]):
            add("rank", rank, host, partial(Rank, board=board, rank=rank, checkpoints=self._directory / "checkpoints"))

    def finish_streams(self) -> None:
        self._add_worker("finisher", "finisher", self.hosts[0], Worker.finish)

    def _consume(self, task: str, options: dict[str, Any], worker: Worker) -> None:
        worker.consume(task, {stream: self.checker.unscored(stream) for stream in STREAMS}, **options)

    def _serve(self, host: Host, role: str) -> None:
        options = {
            "listen" if role == "catalog" else "join": self._address,
            "node-name": host.name,
            "node-timeout": NODE_TIMEOUT_S,
            "rejoin-timeout": self.settings.patience,  # beyond any fault, so that giving a node up excuses nothing
            "drain-timeout": self.settings.patience / 2,
            "bulk-port": BULK_PORT,
            "memory": _MEMORY,
            "spill-limit": _SPILL_LIMIT,
            **{f"{kind}-dir": self.disks[f"{kind}-{host.name}"].directory for kind in _DISK_BYTES},
        }
        flags = [f"--{name}={value}" for name, value in options.items()]
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
        os.execv(sys.executable, [sys.executable, "-m", "streamq", "serve", *flags])

    def _add_worker(self, name: str, role: str, host: Host, job: Callable[[Worker], None], spared: bool = True) -> None:
        def main() -> None:
            seed = self._seeds.getrandbits(63)
            beside_node = host in self.hosts[:NODES]
            job(
                Worker(
                    name, seed, self.settings, self._address, self.line, self._counters, self.started_at, beside_node
                )
            )

        self._add(name, role, host, main, spared)

    def _add(self, name: str, role: str, host: Host, main: Callable[[], None], spared: bool) -> None:
        if (log := self._directory / f"{name}.log") not in self.logs:
            log.write_bytes(b"")
            self.logs.append(log)
        self.processes.append(Process(name, role, host, log, main, spared))
        self.start(self.processes[-1])


@contextlib.contextmanager
def rigged(settings: Settings, directory: Path) -> Iterator[Rig]:
    for name in [name for name in os.environ if name.startswith("STREAMQ_")]:
        del os.environ[name]
    os.environ["STREAMQ_TOKEN"] = secrets.token_hex(16)
    with network(NODES + 1) as hosts, contextlib.ExitStack() as stack:
        unshare_mounts()
        sizes = {f"{kind}-{host.name}": nbytes for host in hosts[:NODES] for kind, nbytes in _DISK_BYTES.items()}
        disks = {name: stack.enter_context(mounted(directory / name, nbytes)) for name, nbytes in sizes.items()}
        rig = Rig(settings, hosts, disks, directory)
        try:
            yield rig
        finally:
            for process in reversed(rig.processes):
                process.kill()
