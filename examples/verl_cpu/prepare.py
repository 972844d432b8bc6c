"""Writes a tokenizer, a model with random weights and the prompts. They are the same in every run."""

import io
import json
import random
import string
from collections.abc import Collection
from pathlib import Path
from typing import Any

import pandas
import tokenizers
import torch
import transformers
from PIL import Image

_WORDS = "system user assistant tool Be brief. Say digits, case please"
_ENDS = ["<|im_end|>", *(f"<|end_{letter}|>" for letter in "abcdefghijklmno")]  # many, so that replies vary in length
_VISION = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"]
# A random model would never spell out a call, so each of these is one token.
_CALLS = [f"<tool_call>{json.dumps({'name': 'digits', 'arguments': {'count': n}})}</tool_call>" for n in range(3, 10)]
_CHAT = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ '<|vision_start|><|image_pad|><|vision_end|>' if part.type == 'image' else part.text }}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}


def prepare(folder: Path, variants: Collection[str]) -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    calls = _CALLS if "tools" in variants else []
    tokenizer = _tokenizer(calls)
    torch.manual_seed(0)
    model = _vision_model(tokenizer, folder / "model") if "images" in variants else _text_model(tokenizer)
    model.generation_config.eos_token_id = tokenizer.convert_tokens_to_ids(_ENDS + calls)
    model.generation_config.pad_token_id = tokenizer.pad_token_id
    model.save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    for name, numbers in {"train": range(256), "val": range(256, 264)}.items():
        pandas.DataFrame([_prompt(number, variants) for number in numbers]).to_parquet(folder / f"{name}.parquet")


def _tokenizer(calls: list[str]) -> Any:
    """Only bytes and the prompts' words, so that a random model soon finds the digits."""
    words = tokenizers.ByteLevelBPETokenizer()
    special = ["<|pad|>", "<|im_start|>", *_ENDS, *_VISION]
    words.train_from_iterator([_WORDS], min_frequency=1, special_tokens=special, show_progress=False)
    words.add_tokens(calls)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(words.to_str()),
        eos_token=_ENDS[0],
        pad_token="<|pad|>",
        chat_template=_CHAT,
    )


def _text_options(tokenizer: Any) -> dict[str, Any]:
    tokens = {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
    return {"vocab_size": len(tokenizer), "num_key_value_heads": 4, **_SIZES, **tokens}


def _text_model(tokenizer: Any) -> Any:
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**_text_options(tokenizer)))


def _vision_model(tokenizer: Any, folder: Path) -> Any:
    """Qwen2-VL, whose positions have several rows for each token (M-RoPE). Its image processor goes to `folder`."""
    start, image, end, video = marks = tokenizer.convert_tokens_to_ids(_VISION)
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    config = transformers.Qwen2VLConfig(
        text_config={**_text_options(tokenizer), "rope_parameters": rope},
        vision_config={"depth": 1, "embed_dim": 16, "num_heads": 2, "hidden_size": _SIZES["hidden_size"]},
        vision_start_token_id=start,
        image_token_id=image,
        vision_end_token_id=end,
        video_token_id=video,
    )
    model = transformers.Qwen2VLForConditionalGeneration(config)
    model.generation_config.suppress_tokens = marks  # in a reply, they would stand for an image that is not there
    transformers.Qwen2VLImageProcessorPil().save_pretrained(folder)
    return model


def _prompt(number: int, variants: Collection[str]) -> dict[str, Any]:
    chance, question = random.Random(number), f"Say digits, case {number}" + " please" * (number % 4)
    row: dict[str, Any] = {
        "data_source": "digits",
        "reward_model": {"style": "rule", "ground_truth": string.digits},
        "extra_info": {"index": number},
    }
    if "spill" in variants:  # veRL copies this into each trajectory, which makes a step 4 MiB
        row["extra_info"]["ballast"] = chance.randbytes(32 << 10).hex()
    if "images" in variants:
        size, file = (56, 56 + 28 * (number % 2)), io.BytesIO()
        Image.frombytes("RGB", size, chance.randbytes(3 * size[0] * size[1])).save(file, "PNG")
        row["images"], question = [{"bytes": file.getvalue()}], f"<image>{question}"
    return row | {"prompt": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": question}]}
