"""Trajectories that also carry an image, routed experts or long Python lists, as veRL's do."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch

from streamq.bench.data import GROUP_SIZE, Sample, trajectories

_PATCHES, _PATCH_WIDTH = (1_000, 2_500), 1176
_ROUTED_TOKENS, _ROUTES, _EXPERTS = (4_000, 16_000), (48, 8), 128
_LIST_TOKENS, _TURNS = 16_000, 40


class Recipe(NamedTuple):
    """One round of a workload. Every process makes the same samples from it."""

    workload: str
    batches: int
    seed: int

    def samples(self) -> list[Sample]:
        shape, rng = SHAPES[self.workload], np.random.default_rng(self.seed)
        samples = trajectories(shape.batch_size * self.batches, self.seed)
        return [sample | extra for sample, extra in zip(samples, shape.extras(len(samples), rng), strict=True)]

    def in_batches(self, receipts: list[Any]) -> list[list[Any]]:
        """Whole groups, in random order, as a replay buffer draws them."""
        groups = np.random.default_rng(self.seed).permutation(np.arange(len(receipts)).reshape(-1, GROUP_SIZE))
        return [[receipts[row] for row in batch] for batch in groups.reshape(self.batches, -1).tolist()]


def bytes_of(samples: list[Sample]) -> int:
    """The tensors' own bytes, and the rest as MessagePack."""
    tensors: list[torch.Tensor] = []
    return len(msgspec.msgpack.encode(samples, enc_hook=tensors.append)) + sum(tensor.nbytes for tensor in tensors)


def _lengths(bounds: tuple[int, int], count: int, rng: np.random.Generator) -> list[int]:
    """Evenly spread, so that every round has the same bytes."""
    return rng.permutation(np.linspace(*bounds, count).astype(int)).tolist()


@cache
def _noise() -> np.ndarray:
    return np.random.default_rng(0).standard_normal((_PATCHES[1], _PATCH_WIDTH), np.float32)


def _images(count: int, rng: np.random.Generator, sharing: int) -> list[Sample]:
    """Each `sharing` neighbours have equal pixels, in tensors of their own: the same noise, shifted anew."""
    extras = []
    for patches in _lengths(_PATCHES, count // sharing, rng):
        shift = np.float32(rng.uniform(-2, 2))
        for _ in range(sharing):
            pixels, grid = torch.from_numpy(_noise()[:patches] + shift), torch.tensor([[1, patches, 1]])
            extras.append({"multi_modal_inputs": {"pixel_values": pixels, "image_grid_thw": grid}})
    return extras


def _experts(count: int, rng: np.random.Generator) -> list[Sample]:
    routes = (rng.integers(_EXPERTS, size=(n, *_ROUTES), dtype=np.int16) for n in _lengths(_ROUTED_TOKENS, count, rng))
    return [{"routed_experts": torch.from_numpy(each)} for each in routes]


def _episode(rng: np.random.Generator) -> Sample:
    turns = [
        {
            "role": "tool" if turn % 2 else "assistant",
            "content": rng.bytes(100).hex(),
            "call": {"id": turn, "args": [1]},
        }
        for turn in range(_TURNS)
    ]
    tokens, log_probs = rng.integers(150_000, size=_LIST_TOKENS), -rng.random(_LIST_TOKENS)
    return {"extra_fields": {"token_ids": tokens.tolist(), "log_probs": log_probs.tolist(), "turns": turns}}


class Shape(NamedTuple):
    extras: Callable[[int, np.random.Generator], list[Sample]]
    tasks: int = 8
    batch_size: int = 32


SHAPES = {
    "vision": Shape(lambda count, rng: _images(count, rng, GROUP_SIZE)),
    "vision_distinct": Shape(lambda count, rng: _images(count, rng, 1)),
    "experts": Shape(_experts),
    "lists": Shape(lambda count, rng: [_episode(rng) for _ in range(count)]),
    "lone": Shape(lambda count, rng: [{}] * count, tasks=1, batch_size=256),
}
