"""What a run produces."""

from typing import Any

import msgspec
import numpy as np


class Settings(msgspec.Struct):
    quick: bool
    directory: str
    device: str | None
    source_device: str | None


class Figure(msgspec.Struct):
    """The median of `repeats` measurements, with their 10th and 90th percentiles."""

    workload: str
    system: str
    case: str
    unit: str
    value: float
    p10: float
    p90: float
    repeats: int
    note: str = ""

    @classmethod
    def of(
        cls, workload: str, system: str, case: str, unit: str, measurements: list[float], note: str = ""
    ) -> "Figure":
        median, p10, p90 = np.percentile(measurements, [50, 10, 90]).tolist()
        return cls(workload, system, case, unit, median, p10, p90, len(measurements), note)


class Run(msgspec.Struct):
    started: str
    settings: Settings
    hardware: dict[str, Any]
    versions: dict[str, str]
    methods: dict[str, str] = {}
    left_out: dict[str, str] = {}
    figures: list[Figure] = []
    failures: dict[str, str] = {}
    elapsed_s: float = 0.0
