"""What a run produces."""

from typing import Any

import msgspec
import numpy as np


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

    @classmethod
    def of(cls, workload: str, system: str, case: str, unit: str, measurements: list[float]) -> "Figure":
        median, p10, p90 = np.percentile(measurements, [50, 10, 90]).tolist()
        return cls(workload, system, case, unit, median, p10, p90, len(measurements))


class Run(msgspec.Struct):
    started: str
    quick: bool
    hardware: dict[str, Any]
    versions: dict[str, str]
    figures: list[Figure] = []
    failures: dict[str, str] = {}
    elapsed_s: float = 0.0
