"""Notes what the store holds at each checkpoint, so that a run can show that it used what its variants name."""

import json
import pathlib
from typing import Any

import transfer_queue as tq
from verl.trainer.ppo.checkpoint_callback import CheckpointCallback

import streamq.sync


class Witness(CheckpointCallback):
    def on_save(self, trainer: Any, global_step: int, checkpoint_dir: str, **_: Any) -> None:
        """veRL calls this after the update, before it clears the step's rows."""
        tags = tq.kv_list("train")["train"]
        keys = [key for key, tag in tags.items() if not (tag.get("is_prompt") or tag.get("is_padding"))]
        rows = tq.kv_batch_get(keys=keys, partition_id="train", select_fields=["multi_modal_inputs", "response_mask"])
        images = [inputs["pixel_values"] for inputs in rows["multi_modal_inputs"] if "pixel_values" in inputs]
        seen = {
            "step": global_step,
            "module": tq.__name__,
            "replay_buffer": type(trainer.replay_buffer).__module__,
            "rows": len(keys),
            "prompts_ahead": sum(bool(tag.get("is_prompt")) for tag in tags.values()),
            "prompts_restored": trainer._restored_tq_prompt_count,
            "pixel_bytes": sum(pixels.nbytes for pixels in images),
            "tool_tokens": int((rows["response_mask"].values() == 0).sum()),
        }
        if tq.__name__.startswith("streamq"):
            with streamq.sync.connect() as client:
                seen["stats"] = client.stats()
        pathlib.Path(checkpoint_dir, "witness.json").write_text(json.dumps(seen, indent=1))
