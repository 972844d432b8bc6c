"""The two classes by which veRL starts the LLM server and sends it weights."""

import inspect
import os
from typing import Any

import ray
from verl.workers.rollout.base import BaseRollout
from verl.workers.rollout.replica import RolloutReplica

from .server import Server


def _server_name(replica_rank: int) -> str:
    return f"hf_cpu_server_{replica_rank}"


class Replica(RolloutReplica):
    async def launch_servers(self) -> None:
        name = _server_name(self.replica_rank)
        actor = ray.remote(Server).options(name=name, num_cpus=0)
        server = actor.remote(self.model_config.path, self.config, self.replica_rank)
        await server.resume_generation.remote()  # so that a failure to start is raised here
        self.servers, self._server_handle, self._server_address = [server], server, name

    async def _keep_memory(self) -> None:
        """There is no device memory to give up or take back."""

    sleep = wake_up = clear_kv_cache = release_kv_cache = resume_kv_cache = _keep_memory


class WeightSender(BaseRollout):
    """Lives in each training rank, or stand-alone rollout worker. A replica's first one sends the weights."""

    def __init__(self, config: Any, model_config: Any, device_mesh: Any, replica_rank: int = 0) -> None:
        super().__init__(config, model_config, device_mesh)
        place = (replica_rank, int(os.environ["RANK"])) if device_mesh is None else device_mesh.get_coordinate()
        self.replica_rank, *within = place
        self.is_leader_rank = not any(within)

    async def update_weights(self, weights: Any, global_steps: int | None = None, **_: Any) -> None:
        if inspect.isawaitable(weights):
            weights = await weights
        # Reading the weights gathers their shards, so every rank must do it.
        weights = {name: tensor.detach().clone() for name, tensor in weights}
        if self.is_leader_rank:
            await ray.get_actor(_server_name(self.replica_rank)).load.remote(weights, global_steps or 0)

    async def resume(self, tags: list[str]) -> None:
        """There is no device memory to take back."""

    async def release(self) -> None:
        """There is no device memory to give up."""
