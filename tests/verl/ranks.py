"""Stands in for veRL's model engine: a real veRL worker, dispatched through `tqbridge`, whose model is a formula."""

import torch
from tensordict import TensorDict
from verl.single_controller.base import Worker
from verl.single_controller.base.decorator import Dispatch, make_nd_compute_dataproto_dispatch_fn, register
from verl.utils import tensordict_utils as tu

from tests.verl import stopwatch

ON_EACH_RANK = make_nd_compute_dataproto_dispatch_fn(mesh_name="actor")


class Rank(Worker):
    def __init__(self, record):
        super().__init__()
        self._register_dispatch_collect_info("actor", dp_rank=self.rank, is_collect=True)
        self._record, self.trained_on, self.faults, self.loss = record, [], 0, 0.0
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
        if self._record:
            self.trained_on += self._rows(data)
        # The job adds the ranks' up. Among the metrics, veRL would keep only the first rank's.
        self.loss = (data["advantages"].values() * data["old_log_probs"].values()).double().sum().item()
        return tu.get_tensordict({}, {"metrics": {"mfu": [0.0]}})

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def save_checkpoint(self, *args, **options):
        pass

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def load_checkpoint(self, *args, **options):
        pass

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def take_report(self):
        report, self.trained_on, self.faults = (self.trained_on, self.faults, self.loss), [], 0
        return report

    def _rows(self, data):
        """Every column, as a model engine would find it."""
        columns = {}
        for name, column in data.items():
            if not (isinstance(column, torch.Tensor) and column.is_nested):
                columns[name] = column.tolist()
                continue
            columns[name] = [row.clone() for row in column.unbind()]
            if name == "position_ids":
                tu.maybe_fix_3d_position_ids(data)
                try:
                    assert all(map(torch.equal, column.unbind(), columns[name]))
                except (AssertionError, RuntimeError):
                    self.faults += 1
        containers = {name: type(column).__name__ for name, column in data.items()}
        return [
            {"containers": containers, **dict(zip(columns, row, strict=True))}
            for row in zip(*columns.values(), strict=True)
        ]
