"""Registers the CPU and its LLM server with veRL, which imports this because VERL_USE_EXTERNAL_MODULES names it."""

import importlib

from . import device  # noqa: F401  (first, because the imports below ask for the platform)

# isort: split

from verl.workers.rollout.base import _ROLLOUT_REGISTRY
from verl.workers.rollout.replica import RolloutReplicaRegistry

# Every process of the job runs this, and few of them need these classes, so they are loaded on demand.
RolloutReplicaRegistry.register("hf_cpu", lambda: importlib.import_module("verl_cpu.rollout").Replica)
_ROLLOUT_REGISTRY["hf_cpu", "async"] = "verl_cpu.rollout.WeightSender"
