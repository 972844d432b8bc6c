"""For `separate_async`: carries the weights from the first training rank to the stand-alone rollout's workers."""

import asyncio
from collections.abc import Awaitable, Iterable
from typing import Any

import ray
import torch
from verl.checkpoint_engine.base import CheckpointEngine, CheckpointEngineRegistry

Weights = Iterable[tuple[str, torch.Tensor]]


@CheckpointEngineRegistry.register("ray_relay")
class Relay(CheckpointEngine):
    def __init__(self, **_: Any) -> None:
        self.receivers: list[Any] = []
        self.inbox: asyncio.Queue[Weights] = asyncio.Queue()

    def prepare(self) -> dict[str, Any]:
        return {"actor": ray.get_runtime_context().current_actor}

    @classmethod
    def build_topology(cls, trainers: int, rollouts: int, metadata: list[dict[str, Any]]) -> tuple[Any, Any]:
        """The arguments of `init_process_group`, for each training rank and for each rollout worker."""
        receivers = [entry["actor"] for entry in metadata[trainers:]]
        return {"receivers": [receivers] + [[]] * (trainers - 1)}, {"receivers": [[]] * rollouts}

    def init_process_group(self, receivers: list[Any]) -> None:
        self.receivers = receivers

    def finalize(self) -> None:
        self.receivers = []

    async def send_weights(self, weights: Weights, global_steps: int | None = None) -> None:
        # Reading the weights gathers their shards, so a rank with no receivers must read them too.
        weights = [(name, tensor.detach().clone()) for name, tensor in weights]
        await asyncio.gather(*(actor.execute_checkpoint_engine.remote("deliver", weights) for actor in self.receivers))

    def deliver(self, weights: Weights) -> None:
        self.inbox.put_nowait(weights)

    def receive_weights(self, global_steps: int | None = None) -> Awaitable[Weights]:
        return self.inbox.get()  # veRL hands this to WeightSender, which awaits it
