"""The task, which a tiny random model learns in a few steps: reply with digits."""

from typing import Any


def compute_score(solution_str: str, ground_truth: str, **_: Any) -> dict[str, float]:
    hits = sum(character in ground_truth for character in solution_str)
    return {"score": hits / max(len(solution_str), 1), "hits": hits}
