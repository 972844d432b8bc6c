"""What the workloads write, and the checks of what they read.

All of it is NumPy work: torch's worker threads keep spinning after an operation, into the timed part that follows.
"""

import contextlib
import mmap
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch

Sample = dict[str, Any]
Columns = dict[str, torch.Tensor]
Rows = Mapping[str, Any]  # by field, then by sample
ChunkRows = Iterable[np.ndarray | torch.Tensor]

TENSOR_FIELDS = ["prompts", "responses", "input_ids", "attention_mask", "position_ids", "response_mask", "log_probs"]
VALUE_FIELDS = ["uid", "data_source", "reward", "num_turns", "extra_info"]
TRAJECTORY_FIELDS = TENSOR_FIELDS + VALUE_FIELDS
TRAJECTORY_BYTES_MAX = 96 << 10
ROUNDTRIP_BYTES = {
    "32 KB": 32 << 10,
    "100 KB": 100 << 10,
    "250 KB": 250 << 10,
    "1 MB": 1 << 20,
    "10 MB": 10 << 20,
    "40 MB": 40 << 20,
}
BATCH_SIZE = 256
ROLLOUT_BATCH = "rollout batch"  # the device workloads' case beside those sizes
STREAM_BATCHES = 8
GROUP_SIZE = 8
RANKS = 4


class WrongResult(Exception):
    """A system gave back something other than what was written."""


class Table:
    """Dense float32 columns. Every element changes at each `advance`, so stale bytes never pass `check`."""

    def __init__(self, samples: int, fields: int, width: int, seed: int = 0) -> None:
        whole_numbers = np.random.default_rng(seed).integers(1 << 22, size=(fields, samples, width), dtype=np.int32)
        self.values = whole_numbers.astype(np.float32)
        self.keys = [f"s{i}" for i in range(samples)]
        self.columns = {f"f{i}": torch.from_numpy(column) for i, column in enumerate(self.values)}

    def advance(self) -> None:
        self.values += 1

    def check(self, got: Rows) -> None:
        for name, column in self.columns.items():
            _check_column(name, column.numpy(), got[name])


def roundtrip_table(nbytes: int, seed: int = 0) -> Table:
    return Table(samples=8, fields=4, width=nbytes // (8 * 4 * 4), seed=seed)


class Chunk:
    """16 samples of 1 MiB of random words, aligned for O_DIRECT. The first word of every 4 KiB says where it belongs.

    Stamping and checking only those words keeps the benchmark's own work far below the cost of moving the bytes.
    """

    ROWS, BYTES = 16, 16 << 20
    _STRIDE = 512
    _PLACES = np.arange(BYTES // 8 // _STRIDE).reshape(ROWS, -1)

    def __init__(self) -> None:
        memory = mmap.mmap(-1, self.BYTES, mmap.MAP_PRIVATE)
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        self._words = np.frombuffer(memory, np.int64).reshape(self.ROWS, -1)
        self._words[:] = np.random.default_rng(0).integers(1 << 63, size=self._words.shape)

    def stamped(self, number: int) -> np.ndarray:
        self._words[:, :: self._STRIDE] = self._PLACES + (number << 32)
        return self._words

    @classmethod
    def check_stamps(cls, rows: ChunkRows) -> int:
        """Gives the chunk's number."""
        stamps = np.stack([np.asarray(row)[:: cls._STRIDE] for row in rows])
        number = int(stamps[0, 0]) >> 32
        _check_column("words", cls._PLACES + (number << 32), stamps)
        return number

    def check_every_byte(self, rows: ChunkRows) -> int:
        number = self.check_stamps(rows)
        _check_column("words", self.stamped(number), list(rows))
        return number


class Payload:
    """One batch, in the forms that the device workloads move. Another process can make it again from `recipe`."""

    def __init__(self, case: str, seed: int) -> None:
        self.recipe = case, seed
        if case == ROLLOUT_BATCH:
            self.rows = by_field(trajectories(BATCH_SIZE, seed))
        else:
            table = roundtrip_table(ROUNDTRIP_BYTES[case], seed)
            self.rows = {name: list(column) for name, column in table.columns.items()}
        self._tensors = {name: column for name, column in self.rows.items() if isinstance(column[0], torch.Tensor)}
        self.nbytes = sum(row.nbytes for column in self._tensors.values() for row in column)

    @cached_property
    def joined(self) -> Rows:
        """Each tensor field as a single row."""
        return {name: [torch.from_numpy(np.concatenate(column))] for name, column in self._tensors.items()}

    @cached_property
    def flat(self) -> torch.Tensor:
        return torch.from_numpy(np.concatenate([column.numpy().view(np.uint8) for [column] in self.joined.values()]))


def moved_to(device: torch.device | str, rows: Rows) -> Rows:
    """One copy for each tensor."""
    return {
        name: [row.to(device, copy=True) for row in column] if isinstance(column[0], torch.Tensor) else column
        for name, column in rows.items()
    }


def shifted(rows: Rows, step: int) -> Rows:
    """Other values in the same shapes."""
    return {
        name: [torch.from_numpy(row.numpy() + step) for row in column]
        if isinstance(column[0], torch.Tensor)
        else column
        for name, column in rows.items()
    }


def by_field(samples: list[Sample]) -> Rows:
    return {name: [sample[name] for sample in samples] for name in samples[0]}


def merged(shares: list[Rows], fields: Sequence[str]) -> Rows:
    """The ranks' shares of a batch, one after the other."""
    if len({len(share[fields[0]]) for share in shares}) > 1:
        raise WrongResult("the ranks got different numbers of samples")
    return {name: [row for share in shares for row in share[name]] for name in fields}


def group_of(key: str) -> str:
    """Keys end in a number, and neighbours form a group."""
    prefix, _, number = key.rpartition("-")
    return f"{prefix}-{int(number) // GROUP_SIZE}"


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


def check_rows(written: Rows, got: Rows) -> None:
    for name, column in written.items():
        _check_column(name, column, got[name])


def _check_column(name: str, written: Any, got: Any) -> None:
    if len(got) != len(written):
        raise WrongResult(f"field {name!r} has {len(got)} rows, not {len(written)}")
    for row, value in enumerate(written):
        if not _same(value, got[row]):
            raise WrongResult(f"row {row} of field {name!r} differs from what was written")


def _same(written: Any, got: Any) -> bool:
    if isinstance(written, dict):
        return isinstance(got, dict) and got.keys() == written.keys() and all(_same(written[k], got[k]) for k in got)
    if not isinstance(written, torch.Tensor | np.ndarray):
        return bool(written == got)
    written, got = np.asarray(written), np.asarray(got.cpu() if isinstance(got, torch.Tensor) else got)
    return written.dtype == got.dtype and np.array_equal(written, got)
