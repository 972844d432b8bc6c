"""veRL's replay buffer, with each batch's rows in a fixed order, so that a `sync` run repeats bit for bit.

veRL trains on rows in the order in which they were put. That follows timing, and changes the rounding of every sum.
"""

from typing import Any

import transfer_queue as tq
from verl.trainer.ppo.v1 import replay_buffer


class ReplayBuffer(replay_buffer.ReplayBuffer):
    def sample(self, *args: Any, **options: Any) -> tuple[Any, dict[str, Any]]:
        batch, metrics = super().sample(*args, **options)
        rows = tq.kv_batch_get(keys=batch.keys, partition_id=batch.partition_id, select_fields=["input_ids"])
        tokens = [row.tolist() for row in rows["input_ids"].unbind()]
        batch.reorder(sorted(range(len(tokens)), key=tokens.__getitem__))
        return batch, metrics
