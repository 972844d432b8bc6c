"""Stands in for veRL's model engine: a real veRL worker, dispatched through `tqbridge`, whose model is a formula."""

import torch
from tensordict import TensorDict
from verl.single_controller.base import Worker
from verl.single_controller.base.decorator import Dispatch, make_nd_compute_dataproto_dispatch_fn, register
from verl.utils import tensordict_utils as tu

from tests.verl.benchmark import stopwatch

ON_EACH_RANK = make_nd_compute_dataproto_dispatch_fn(mesh_name="actor")


class Rank(Worker):
    def __init__(self):
        super().__init__()
        self._register_dispatch_collect_info("actor", dp_rank=self.rank, is_collect=True)
        self.loss = 0.0
        stopwatch.install()

    @register(dispatch_mode=ON_EACH_RANK)
    def compute_log_prob(self, data):
        tokens = data["input_ids"]
        logits = (tokens.values() % 13 + 1) / 13 / tu.get(data, "temperature")
        outputs = {"log_probs": -logits, "entropy": logits.sqrt()}
        nested = {name: torch.nested.nested_tensor_from_jagged(out, tokens.offsets()) for name, out in outputs.items()}
        return TensorDict(nested, batch_size=len(data))

    @register(dispatch_mode=ON_EACH_RANK)
    def update_actor(self, data):
        # The job adds the ranks' up. Among the metrics, veRL would keep only the first rank's.
        self.loss = (data["advantages"].values() * data["old_log_probs"].values()).double().sum().item()
        images = filter(None, tu.get(data, "multi_modal_inputs"))
        self.loss += sum(inputs["pixel_values"][::100].double().mean().item() for inputs in images)
        return tu.get_tensordict({}, {"metrics": {"mfu": [0.0]}})

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def last_loss(self):
        return self.loss
