"""What the workloads write, and the checks of what they read.

All of it is NumPy work: torch's worker threads keep spinning after an operation, into the timed part that follows.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

Sample = dict[str, Any]
Columns = dict[str, torch.Tensor]
Rows = Mapping[str, Sequence[Any]]  # by field, then by sample

TENSOR_FIELDS = ["prompts", "responses", "input_ids", "attention_mask", "position_ids", "response_mask", "log_probs"]
VALUE_FIELDS = ["uid", "data_source", "reward", "num_turns", "extra_info"]
TRAJECTORY_FIELDS = TENSOR_FIELDS + VALUE_FIELDS
TRAJECTORY_BYTES_MAX = 96 << 10


class WrongResult(Exception):
    """A system gave back something other than what was written."""


class Table:
    """Dense float32 columns. Every element changes at each `advance`, so stale bytes never pass `check`."""

    def __init__(self, samples: int, fields: int, width: int) -> None:
        whole_numbers = np.random.default_rng(0).integers(1 << 22, size=(fields, samples, width), dtype=np.int32)
        self._values = whole_numbers.astype(np.float32)
        self.keys = [f"s{i}" for i in range(samples)]
        self.columns = {f"f{i}": torch.from_numpy(column) for i, column in enumerate(self._values)}

    def advance(self) -> None:
        self._values += 1

    def check(self, got: Rows) -> None:
        for name, column in self.columns.items():
            _check_column(name, column.numpy(), got[name])


def trajectories(count: int, seed: int) -> list[Sample]:
    """Samples of about 48 KB, whose `uid` is also their key. Even the masks are random, so no two look alike."""
    rng = np.random.default_rng(seed)
    return [_trajectory(f"r{seed}-{i}", rng) for i in range(count)]


def _trajectory(uid: str, rng: np.random.Generator) -> Sample:
    prompt, response = int(rng.integers(64, 513)), int(rng.integers(64, 2049))
    tokens = rng.integers(150_000, size=prompt + response)
    arrays = [
        tokens[:prompt].copy(),
        tokens[prompt:].copy(),
        tokens,
        tokens & 1,
        np.arange(len(tokens)) + tokens[0],
        (tokens[prompt:] & 1).astype(np.int8),
        -rng.random(response, dtype=np.float32),
    ]
    values = [uid, "gsm8k", rng.random(), 1 + response % 5, {"split": "train", "index": int(tokens[0])}]
    return dict(zip(TRAJECTORY_FIELDS, [*map(torch.from_numpy, arrays), *values], strict=True))


def check_batches(written: list[Sample], batches: list[Rows]) -> None:
    """Every sample must come back exactly once, in any order."""
    by_uid = {sample["uid"]: sample for sample in written}
    if sorted(uid for batch in batches for uid in batch["uid"]) != sorted(by_uid):
        raise WrongResult("samples are missing, repeated or unknown")
    for batch in batches:
        samples = [by_uid[uid] for uid in batch["uid"]]
        for name in samples[0]:
            _check_column(name, [sample[name] for sample in samples], batch[name])


def _check_column(name: str, written: Any, got: Sequence[Any]) -> None:
    if len(got) != len(written):
        raise WrongResult(f"field {name!r} has {len(got)} rows, not {len(written)}")
    for row, value in enumerate(written):
        if not _same(value, got[row]):
            raise WrongResult(f"row {row} of field {name!r} differs from what was written")


def _same(written: Any, got: Any) -> bool:
    if not isinstance(written, torch.Tensor | np.ndarray):
        return bool(written == got)
    written, got = np.asarray(written), np.asarray(got)
    return written.dtype == got.dtype and np.array_equal(written, got)
