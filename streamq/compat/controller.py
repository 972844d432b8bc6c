"""Programs that use a `StreamingDataset` get its config from TransferQueue's controller, a Ray actor with a name.

A switched job has no such actor. One that answered to the name would be taken for theirs by the cluster's other jobs,
and one of theirs must not be reached from here. So the look-up is answered in this process.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from importlib import resources
from types import SimpleNamespace
from typing import Any

from streamq.compat.conventions import Conventions
from streamq.compat.switch import DROP_IN


@functools.cache
def answer_look_ups(conventions: Callable[[], Conventions]) -> None:
    ray: Any = sys.modules["ray"]
    get_actor = ray.get_actor

    def get_config() -> Any:
        from omegaconf import OmegaConf

        config: Any = OmegaConf.create((resources.files(DROP_IN) / "config.yaml").read_text())
        config.controller.update(sampler=conventions().sampler, polling_mode=conventions().polling_mode)
        return ray.put(config)

    @functools.wraps(get_actor)
    def get_actor_or_controller(name: str, namespace: str | None = None) -> Any:
        if name == "TransferQueueController":
            conventions()  # once the engine has been closed this raises a ValueError, as Ray would
            return SimpleNamespace(get_config=SimpleNamespace(remote=get_config))
        return get_actor(name, namespace)

    ray.get_actor = get_actor_or_controller
