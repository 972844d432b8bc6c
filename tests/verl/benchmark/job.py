"""A veRL training job that names no data plane: `python -m tests.verl.benchmark.job OPTIONS_JSON REPORT_PATH`.

veRL's own trainer runs `fit`. Formulas replace the model engine and the LLM server: see ranks.py and rollout.py.
"""

import json
import pickle
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import ray
import transfer_queue as tq
from hydra import compose, initialize_config_module
from verl.single_controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup
from verl.trainer.constants_ppo import get_ppo_ray_runtime_env
from verl.trainer.ppo.v1 import AgentLoopManagerTQ, get_trainer_cls, trainer_base

from tests.verl.benchmark import rollout, stopwatch
from tests.verl.benchmark.ranks import Rank

OWN_RAY = {
    "num_cpus": 16,
    "include_dashboard": False,
    "_system_config": {"prestart_worker_first_driver": False, "enable_worker_prestart": False},
}
NO_POLLING = [
    "trainer.v1.sampler.custom_sampler.path=pkg://streamq.integrations.verl.replay_buffer",
    "trainer.v1.sampler.custom_sampler.name=ReplayBuffer",
]


def configure(options, directory):
    rollout.save_model(directory / "model")
    overrides = {
        "trainer.logger": "[]",
        "trainer.val_before_train": False,
        "trainer.total_training_steps": options.steps,
        "trainer.default_local_dir": directory / "checkpoints",
        "algorithm.adv_estimator": "grpo",
        "data.train_batch_size": options.prompts,
        "data.shuffle": False,
        "data.dataloader_num_workers": 0,
        "actor_rollout_ref.model.path": directory / "model",
        "actor_rollout_ref.actor.ppo_mini_batch_size": options.prompts,
        "actor_rollout_ref.rollout.name": "vllm",
        "actor_rollout_ref.rollout.n": 8,
        "actor_rollout_ref.rollout.calculate_log_probs": True,
        "actor_rollout_ref.rollout.agent.num_workers": 1,
        "actor_rollout_ref.rollout.agent.default_agent_loop": "stand_in",
        "transfer_queue.backend.SimpleStorage.num_data_storage_units": 1,
    }
    with initialize_config_module("verl.trainer.config", version_base=None):
        settings = [f"{name}={value}" for name, value in overrides.items()] + NO_POLLING * options.no_polling
        return compose("ppo_trainer", settings)


class Job:
    def __init__(self, options, config):
        self.options, self.config = options, config
        tq.init(config.transfer_queue)
        self.agents = AgentLoopManagerTQ.create(config=config, llm_client=rollout.Server())
        pool = RayResourcePool([2], use_gpu=False, max_colocate_count=1)
        self.ranks = RayWorkerGroup(pool, RayClassWithInitArgs(ray.remote(Rank)), use_gpu=False)
        self.on_agent(rollout.Remote.prepare)
        if options.images:
            self.on_agent(rollout.Remote.add_images)
        stopwatch.install()

    def on_agent(self, function):
        return ray.get(self.agents.agent_loop_workers[0].__ray_call__.remote(function))

    def on_ranks(self, function):
        return ray.get([worker.__ray_call__.remote(function) for worker in self.ranks.workers])

    def fit(self):
        """Returns a report on each step."""
        job, steps = self, []

        class Trainer(get_trainer_cls("sync")):
            def _setup(self):
                self._init_tokenizer()
                dataset = rollout.Prompts(job.options.prompts * (job.options.steps + 2))
                with mock.patch.object(trainer_base, "create_rl_dataset", return_value=dataset):
                    self._init_dataloader()
                self._init_dump_executor()
                self.actor_rollout_wg = job.ranks
                self.checkpoint_manager = mock.Mock(**{"update_weights.return_value": {}})
                self.resource_pool_manager = SimpleNamespace(get_n_gpus=lambda: 2)
                self.reward_loop_manager = SimpleNamespace(reward_loop_worker_handles=[])
                self._load_checkpoint()

            def _fetch_one_gen_batch(self):
                batch = super()._fetch_one_gen_batch()
                batch["uid"] = trainer_base.tu.get_tensordict({"uid": [f"q{i}" for i in batch["index"]]}).get("uid")
                return batch

            def on_step_begin(self):
                steps.append({"began": time.time()})

            def on_sample_end(self):
                steps[-1]["sampled"] = time.time()
                stopwatch.take()

            def _compute_metrics(self, batch, metrics, *args, **kwargs):
                super()._compute_metrics(batch, metrics, *args, **kwargs)
                steps[-1].update(job.report())

        trainer = Trainer(config=self.config)
        trainer.init()
        trainer.fit(self.agents)
        return steps

    def report(self):
        return {
            "ended": time.time(),
            "last_put_at": self.on_agent(rollout.Remote.last_put_at),
            "calls": {"trainer": [stopwatch.take()], "ranks": self.on_ranks(stopwatch.take)},
            "loss": sum(self.ranks.last_loss()),
        }


def main(options):
    with tempfile.TemporaryDirectory() as name:
        config = configure(options, Path(name))
        ray.init(runtime_env=get_ppo_ray_runtime_env(config), **OWN_RAY)
        try:
            return Job(options, config).fit()
        finally:
            tq.close()


if __name__ == "__main__":
    Path(sys.argv[2]).write_bytes(pickle.dumps(main(SimpleNamespace(**json.loads(sys.argv[1])))))
