"""Watches each process's memory, descriptors and threads, and says which of them grow."""

import contextlib
import os
from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import NamedTuple

from soak.plan import Violation


class Usage(NamedTuple):
    memory_mib: float  # resident, private and shared, without mapped files
    descriptors: float
    threads: float


_READINGS_MIN = 40
_READINGS_STEADY = 240  # in a shorter life, one fault that takes clients away can fill a quarter
_SLACK = Usage(32, 16, 8)  # pools, arenas and idle connections fill slowly, up to their bounds


def usage_of(pid: int) -> Usage:
    status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    kib = sum(int(status[name].split()[0]) for name in ("RssAnon", "RssShmem"))
    return Usage(round(kib / 1024, 1), len(os.listdir(f"/proc/{pid}/fd")), int(status["Threads"]))


class Growth:
    """It compares the medians of the second and the last quarter of each life. The first is for warming up."""

    def __init__(self) -> None:
        self.readings: defaultdict[tuple[str, int], list[Usage]] = defaultdict(list)

    def read(self, name: str, pid: int) -> None:
        with contextlib.suppress(OSError, KeyError):  # it is just ending
            usage = usage_of(pid)
            self.readings[name, pid].append(usage)

    def trends(self) -> list[tuple[str, int, Usage, Usage]]:
        """The name, the number of readings and both medians of each long life, the longest last."""
        trends = []
        for (name, _), readings in sorted(self.readings.items(), key=lambda life: len(life[1])):
            if len(readings) >= _READINGS_MIN:
                quarter = len(readings) // 4
                trends.append(
                    (name, len(readings), _typical(readings[quarter : 2 * quarter]), _typical(readings[-quarter:]))
                )
        return trends

    def violations(self) -> list[Violation]:
        return [
            Violation("growth", f"{name}: {what} went from {before:g} to {after:g}")
            for name, readings, early, late in self.trends()
            for what, before, after, slack in zip(Usage._fields, early, late, _SLACK, strict=True)
            if after > before + slack * (1 if readings >= _READINGS_STEADY else 3)
        ]


def _typical(readings: list[Usage]) -> Usage:
    return Usage(*(round(median(column), 1) for column in zip(*readings, strict=True)))
