"""Lets veRL load a critic on a CPU. It always asks for FlashAttention there, which needs a card."""

from typing import Any

from transformers import AutoModelForTokenClassification

_load = AutoModelForTokenClassification.from_pretrained


def _load_with_sdpa(*args: Any, **options: Any) -> Any:
    return _load(*args, **options | {"attn_implementation": "sdpa"})


AutoModelForTokenClassification.from_pretrained = _load_with_sdpa
