"""Reads what a run has written to its folder, and compares two runs."""

import dataclasses
import json
import math
import re
from pathlib import Path
from typing import Any

REWARD = "critic/score/mean"
_MEASURED = re.compile(r"^timing|perf/")  # of the machine, and not of the training
_RAY_PREFIX = re.compile(r"\x1b\[[\d;]*m|\([\w.]+ pid=[^)]*\)| \[repeated \d+x.*")


@dataclasses.dataclass(frozen=True)
class Results:
    folder: Path

    @property
    def log(self) -> Path:
        return self.folder / "log.txt"

    def metrics(self) -> dict[int, dict[str, Any]]:
        """By step, as far as the run has come. Step 0 is the validation before training."""
        path = self.folder / "metrics.jsonl"
        whole_lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return {entry["step"]: entry["data"] for entry in map(json.loads, whole_lines)}

    def series(self, name: str) -> list[float]:
        return [metrics[name] for metrics in self.metrics().values() if name in metrics]

    def replies(self) -> list[tuple[int, str, str, float]]:
        """The step, prompt, reply and score of every row that was trained on."""
        lines = [line for path in self.folder.glob("rollouts/*.jsonl") for line in path.read_bytes().splitlines()]
        return sorted((row["step"], row["input"], row["output"], row["score"]) for row in map(json.loads, lines))

    def witnessed(self) -> list[dict[str, Any]]:
        """What witness.py saw at each checkpoint."""
        seen = [json.loads(path.read_text()) for path in self.folder.glob("checkpoints/*/witness.json")]
        return sorted(seen, key=lambda each: each["step"])

    def cause_of_failure(self) -> str:
        """The log's first errors, since later ones tend to follow from them; or else its end."""
        lines = [_RAY_PREFIX.sub("", line).strip() for line in self.log.read_text(errors="replace").splitlines()]
        errors = list(dict.fromkeys(line for line in lines if re.match(r"[\w.]*(Error|Exception): ", line)))
        return "\n".join(line[:400] for line in errors[:6] or lines[-15:])


def training_metrics(run: Results) -> dict[tuple[int, str], Any]:
    steps = run.metrics().items()
    return {(step, name): value for step, row in steps for name, value in row.items() if not _MEASURED.search(name)}


def differences(ours: Results, theirs: Results) -> list[str]:
    found = [] if ours.replies() == theirs.replies() else ["the replies or their scores"]
    first, second = training_metrics(ours), training_metrics(theirs)
    for step, name in sorted(first.keys() | second.keys()):
        one, other = first.get((step, name), "missing"), second.get((step, name), "missing")
        if one != other and not (isinstance(one, float) and isinstance(other, float) and _close(one, other)):
            found.append(f"{name} at step {step}: {one} and {other}")
    return found


def _close(one: float, other: float) -> bool:
    return math.isclose(one, other, rel_tol=1e-6, abs_tol=1e-6)
