"""A histogram with one number for each sample."""

from __future__ import annotations

import sys
from array import array
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from streamq.columnar.forms import as_numpy

_BARS = 16
_BAR_CELLS_MAX = 60


class Histogram:
    def __init__(self) -> None:
        self.numbers = array("d")
        self.others: Counter[str] = Counter()
        self._summed = False

    def add(self, value: Any) -> None:
        """A row of numbers counts as its sum, which is how a reward by token becomes a score."""
        try:
            numbers = as_numpy(value) if isinstance(value, torch.Tensor) else np.asarray(value)
        except ValueError:
            numbers = np.asarray(None)
        if numbers.dtype.kind not in "biuf":
            self.others["without it" if value is None else "not a number"] += 1
        elif np.isfinite(total := numbers.sum(dtype=np.float64)):
            self.numbers.append(total)
            self._summed |= numbers.size > 1
        else:
            self.others[str(total)] += 1

    def lines(self, name: str, width: int) -> Iterator[str]:
        numbers = np.asarray(self.numbers)
        others = "".join(f", {count:,} {what}" for what, count in self.others.items())
        yield f"{name}{', summed in each sample' * self._summed}: {len(numbers):,} samples{others}"
        if not len(numbers):
            return
        figures = {"min": np.min, "median": np.median, "mean": np.mean, "max": np.max, "std": np.std}
        yield "  ".join(f"{label} {figure(numbers):.6g}" for label, figure in figures.items())  # type: ignore[operator]
        values, counts = np.unique(numbers, return_counts=True)
        labels = [f"{value:.6g}" for value in values[: _BARS + 1]]
        if len(values) > _BARS:
            edges = np.linspace(values[0], values[-1], _BARS + 1)
            counts, labels = np.histogram(numbers, edges)[0], [f"{a:.4g} to {b:.4g}" for a, b in pairwise(edges)]
        rows = [f"{label:>{max(map(len, labels))}}  {count:>7,}  " for label, count in zip(labels, counts, strict=True)]
        cells = max(min(width - len(rows[0]), _BAR_CELLS_MAX), 1)
        mark = "█" if "utf" in sys.stdout.encoding.lower() else "#"
        yield from (row + mark * -(-count * cells // counts.max()) for row, count in zip(rows, counts, strict=True))
