"""veRL's settings for the job, and the named changes to them."""

import dataclasses
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from . import evidence
from .results import Results

_HERE = Path(__file__).parent
_MODEL, _ACTOR, _ROLLOUT = (f"actor_rollout_ref.{part}" for part in ("model", "actor", "rollout"))
_SAMPLER = "trainer.v1.sampler.custom_sampler"
_NO_POLLING = {f"{_SAMPLER}.path": "pkg://streamq.integrations.verl.replay_buffer", f"{_SAMPLER}.name": "ReplayBuffer"}
_ORDERED = {f"{_SAMPLER}.path": "pkg://verl_cpu.ordered", f"{_SAMPLER}.name": "ReplayBuffer"}


def _on_cpu(model: str, engine: str) -> dict[str, Any]:
    return {
        f"+{model}.override_config.attn_implementation": "sdpa",
        f"{model}.use_remove_padding": False,
        f"{model}.enable_gradient_checkpointing": False,
        f"{engine}.use_torch_compile": False,
        f"+{engine}.mixed_precision.param_dtype": "fp32",
    }


_BASE = {
    "algorithm.adv_estimator": "grpo",
    "data.train_batch_size": 8,
    "data.max_prompt_length": 64,
    "data.max_response_length": 16,
    "data.seed": 1,
    "data.dataloader_num_workers": 0,
    "reward.custom_reward_function.path": "pkg://verl_cpu.reward",
    "reward.num_workers": 1,
    **_on_cpu(_MODEL, f"{_ACTOR}.fsdp_config"),
    f"{_ACTOR}.strategy": "fsdp2",
    f"{_ACTOR}.use_torch_compile": False,
    f"{_ACTOR}.optim.lr": 1e-2,
    f"{_ACTOR}.ppo_mini_batch_size": 8,
    f"{_ACTOR}.ppo_micro_batch_size_per_gpu": 16,
    f"{_ROLLOUT}.name": "hf_cpu",
    f"{_ROLLOUT}.n": 8,
    f"{_ROLLOUT}.max_num_seqs": 32,
    f"{_ROLLOUT}.calculate_log_probs": True,
    f"{_ROLLOUT}.tensor_model_parallel_size": 1,
    f"{_ROLLOUT}.log_prob_micro_batch_size_per_gpu": 16,
    f"{_ROLLOUT}.agent.num_workers": 1,
    "transfer_queue.backend.SimpleStorage.num_data_storage_units": 1,
    "trainer.device": "cpu",
    "trainer.n_gpus_per_node": 1,
    "trainer.logger": "[console,file]",
    "trainer.test_freq": 4,
    "trainer.save_freq": 4,
    "trainer.checkpoint_callback_class": "verl_cpu.witness.Witness",
}


@dataclasses.dataclass(frozen=True)
class Variant:
    about: str
    evidence: Callable[[Results], tuple[Any, str]]  # true if the run used the feature, and what shows that
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    on_streamq: dict[str, Any] = dataclasses.field(default_factory=dict)  # settings that TransferQueue's run lacks
    plugins: tuple[str, ...] = ()
    repeats: bool = True  # false if timing decides which samples a step gets


VARIANTS = {
    "colocate_async": Variant(
        "generate ahead of the trainer, with streamq's replay buffer",
        evidence.ran_ahead,
        {"trainer.v1.trainer_mode": "colocate_async"},
        _NO_POLLING,
        repeats=False,
    ),
    "separate_async": Variant(
        "the same, with a second LLM server that does not pause for training",
        evidence.ran_ahead,
        {
            "trainer.v1.trainer_mode": "separate_async",
            "trainer.v1.separate_async.parameter_sync_step": 2,
            f"{_ACTOR}.ppo_mini_batch_size": 4,
            f"{_ROLLOUT}.nnodes": 1,
            f"{_ROLLOUT}.n_gpus_per_node": 1,
            f"{_ROLLOUT}.checkpoint_engine.backend": "ray_relay",
            f"{_ROLLOUT}.checkpoint_engine.custom_backend_module": "verl_cpu.relay",
        },
        _NO_POLLING,
        repeats=False,
    ),
    "critic": Variant(
        "PPO with a value model, in the place of GRPO",
        evidence.trained_a_critic,
        {
            "algorithm.adv_estimator": "gae",
            **_on_cpu("critic.model", "critic.fsdp"),
            "critic.model.path": f"${{{_MODEL}.path}}",
            "critic.strategy": "fsdp2",
            "critic.optim.lr": 1e-3,
            "critic.ppo_micro_batch_size_per_gpu": 16,
        },
        plugins=("verl_cpu.critic",),
    ),
    "tools": Variant(
        "several turns, with tool calls",
        evidence.called_tools,
        {
            "data.max_response_length": 48,
            f"{_ROLLOUT}.agent.default_agent_loop": "tool_agent",
            f"{_ROLLOUT}.multi_turn.enable": True,
            f"{_ROLLOUT}.multi_turn.function_tool_path": _HERE / "tool.py",
        },
    ),
    "images": Variant(
        "a tiny Qwen2-VL, with an image in each prompt",
        evidence.stored_pixels,
        {"data.custom_cls.path": "pkg://verl_cpu.vision", "data.custom_cls.name": "Dataset"},
        plugins=("verl_cpu.vision",),
    ),
    "dapo": Variant(
        "replace the groups whose rewards are all equal",
        evidence.filtered_groups,
        {
            "algorithm.filter_groups.enable": True,
            "algorithm.filter_groups.metric": "score",
            f"{_ROLLOUT}.n": 4,  # in smaller groups, equal rewards are common
        },
        repeats=False,
    ),
    "spill": Variant(
        "a step that does not fit in streamq's memory",
        evidence.spilled,
        on_streamq={
            "+transfer_queue.backend.StreamQ.memory": "2MiB",
            "+transfer_queue.backend.StreamQ.spill_dir": "${trainer.default_local_dir}/../spill",
        },
    ),
    "two_nodes": Variant(
        "two Ray nodes in network namespaces, with a rank and an agent worker on each",
        evidence.used_both_nodes,
        {"trainer.nnodes": 2, f"{_ROLLOUT}.tensor_model_parallel_size": 2, f"{_ROLLOUT}.agent.num_workers": 2},
    ),
}
# The second pair, because transformers has no value head for Qwen2-VL.
INCOMPATIBLE = [("colocate_async", "separate_async"), ("critic", "images")]


def repeats(names: Collection[str]) -> bool:
    return all(VARIANTS[name].repeats for name in names)


def settings(names: Collection[str], on_streamq: bool) -> dict[str, Any]:
    chosen = _BASE | (_ORDERED if repeats(names) else {})
    for name in names:
        chosen |= VARIANTS[name].settings | (VARIANTS[name].on_streamq if on_streamq else {})
    return chosen
