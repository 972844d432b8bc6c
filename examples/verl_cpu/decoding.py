"""Generates a batch of replies with Hugging Face's `generate`. A reply does not depend on the rest of its batch."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers


@dataclasses.dataclass
class Request:
    prompt: list[int]
    images: list[Any]
    limit: int
    temperature: float
    random: torch.Generator


class Reply(NamedTuple):
    tokens: list[int]
    log_probs: list[float]
    complete: bool


class _Draw(transformers.LogitsProcessor):
    """Samples each row with its own generator, and leaves `generate` only that token to choose."""

    def __init__(self, requests: list[Request]) -> None:
        self.requests = requests
        self.log_probs: list[list[float]] = [[] for _ in requests]

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        chosen = torch.full_like(scores, -torch.inf)
        for row, request in enumerate(self.requests):
            log_p = (scores[row] / (request.temperature or 1)).log_softmax(-1)
            token = log_p.exp().multinomial(1, generator=request.random) if request.temperature else log_p.argmax()
            chosen[row, token] = 0
            self.log_probs[row].append(log_p[token].item())
        return chosen


class Decoder:
    def __init__(self, path: str, processor: Any) -> None:
        kind = transformers.AutoModelForImageTextToText if processor else transformers.AutoModelForCausalLM
        # In single precision, a batch's padding changes the rounding enough to change a token now and then.
        self.model = kind.from_pretrained(path, dtype=torch.float64).eval()
        self.processor = processor

    def decode(self, batch: list[Request], interrupted: Callable[[], bool]) -> list[Reply]:
        width = max(len(request.prompt) for request in batch)
        ids = torch.tensor([[-1] * (width - len(request.prompt)) + request.prompt for request in batch])
        draw = _Draw(batch)
        rows = self.model.generate(
            input_ids=ids.clamp(min=0),
            attention_mask=(ids >= 0).long(),
            do_sample=False,
            logits_processor=[draw],
            stopping_criteria=[lambda ids, *_, **__: torch.full((len(ids),), interrupted())],
            max_new_tokens=max(request.limit for request in batch),
            **self._image_inputs(batch, ids),
        )
        ends, replies = self.model.generation_config.eos_token_id, []
        for request, row, log_probs in zip(batch, rows[:, width:].tolist(), draw.log_probs, strict=True):
            length = min([request.limit] + [at + 1 for at, token in enumerate(row) if token in ends])
            replies.append(Reply(row[:length], log_probs[:length], complete=length <= len(row)))
        return replies

    def _image_inputs(self, batch: list[Request], ids: torch.Tensor) -> dict[str, torch.Tensor]:
        if not (images := [image for request in batch for image in request.images]):
            return {}
        is_image = ids == self.processor.image_token_id
        return {**self.processor.image_processor(images, return_tensors="pt"), "mm_token_type_ids": is_image.long()}
