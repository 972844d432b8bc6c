"""Placement groups, torch's threads and flags."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import torch

_THREADS_MAX = 16


def get_placement_group(num_ray_actors: int, num_cpus_per_actor: int = 1) -> Any:
    """Spread over the nodes, and ready."""
    import ray

    group = ray.util.placement_group([{"CPU": num_cpus_per_actor}] * num_ray_actors, strategy="SPREAD")
    ray.get(group.ready())
    return group


@contextlib.contextmanager
def limit_pytorch_auto_parallel_threads(target_num_threads: int | None = None, info: str = "") -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(min(target_num_threads or _THREADS_MAX, os.cpu_count() or 1))
    try:
        yield
    finally:
        torch.set_num_threads(before)


def get_env_bool(env_key: str, default: bool = False) -> bool:
    return os.environ.get(env_key, str(default)).strip().lower() in ("1", "true", "yes", "y", "on")
