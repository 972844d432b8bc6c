"""What a run is made of: its settings, streams, tasks and sample numbers."""

import mmap
import os
import tempfile
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int64]

STREAMS: dict[str, dict[str, Any]] = {"plain": {}, "replicated": {"replicas": 2}, "durable": {"durable": True}}
# A producer writes "payload", and for a large one an "echo" of it in wide integers inside a dict. It forks some.
# Whoever consumes as "score" writes "score", so "train" reads two processes' writes.
TASKS = {"score": ["payload"], "train": ["payload", "score"], "audit": ["payload", "echo"]}
JOB = "job"  # the stream of `soak.job`
NODES = 3
NODE_TIMEOUT_S = 2.0
PAUSE_S = 5 * NODE_TIMEOUT_S, 8 * NODE_TIMEOUT_S  # beyond the workers' engine_timeout, and their leases


def options_of(stream: str) -> dict[str, Any]:
    return {"tasks": ["reward", "train"], "durable": True} if stream == JOB else {"tasks": TASKS, **STREAMS[stream]}


class Violation(NamedTuple):
    kind: str
    detail: str


@dataclass(frozen=True)
class Settings:
    seed: int
    minutes: float
    rate: int
    faults_per_minute: float
    patience: float
    only: tuple[str, ...] = ()
    plant: tuple[str, ...] = ()

    @property
    def put_size(self) -> int:
        """On average."""
        return min(512, max(16, self.rate // 25))

    @property
    def batch_size(self) -> int:
        return 2 * self.put_size

    @property
    def backlog_max(self) -> int:
        """Of a stream. Beyond it producers pause, or on a busy machine they would outrun the consumers for ever."""
        return max(3 * self.rate, 20 * self.batch_size)


def scores(ids: Ids) -> Ids:
    """Never zero, and different for every sample."""
    return (2 * ids + 1) * 0x9E3779B1


class Counters:
    """One stream's, shared by forked processes. Numbers come from a file's offset: there is no lock to die holding."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 - it lasts as long as the run
        self.backlog = memoryview(mmap.mmap(-1, 8)).cast("q")

    def take(self, count: int) -> int:
        """The first of `count` new numbers."""
        return os.lseek(self._file.fileno(), count, os.SEEK_CUR) - count

    @property
    def next(self) -> int:
        return self.take(0)
