"""Lets veRL give images to Qwen2-VL without torchvision, whose usual builds do not load beside a CPU-only torch."""

from typing import Any

from transformers import Qwen2VLProcessor
from verl.utils.dataset.rl_dataset import RLHFDataset

# The processor's third part, for videos, is the one that needs torchvision. Its part for images can use Pillow.
Qwen2VLProcessor.get_attributes = classmethod(lambda _: ["image_processor", "tokenizer"])


class Dataset(RLHFDataset):
    @classmethod
    def _process_multi_modal_info(cls, messages: list[dict[str, Any]], **_: Any) -> tuple[Any, None, None]:
        """The images, videos and sounds of a prompt. veRL's own method uses qwen_vl_utils, and so torchvision."""
        parts = [part for message in messages if isinstance(message["content"], list) for part in message["content"]]
        return [part["image"] for part in parts if part["type"] == "image"] or None, None, None
