"""The LLM server, in the place of vLLM: a Ray actor that batches requests, takes new weights and can be paused."""

import asyncio
import collections
from typing import Any

import torch
from verl.utils import hf_processor
from verl.workers.rollout.replica import TokenOutput

from .decoding import Decoder, Reply, Request


class Server:
    def __init__(self, path: str, config: Any, replica_rank: int) -> None:
        self.decoder = Decoder(path, hf_processor(path))
        self.config, self.replica_rank = config, replica_rank
        self.version = 0
        self.asked: collections.Counter[tuple[int, ...]] = collections.Counter()  # of this version, by prompt
        self.waiting: list[tuple[Request, asyncio.Future[TokenOutput]]] = []
        self.model_lock = asyncio.Lock()
        self.admitting = asyncio.Event()
        self.admitting.set()

    async def generate(
        self, prompt_ids: list[int], sampling_params: dict[str, Any], image_data: list[Any] | None = None, **_: Any
    ) -> TokenOutput:
        if sampling_params.get("top_p", 1) < 1 or sampling_params.get("top_k", -1) > 0:
            raise ValueError("the CPU's LLM server has neither top_p nor top_k: leave them at 1 and -1")
        await self.admitting.wait()
        # The seed leaves out the order of arrival, so a prompt gets the same set of replies in every run.
        prompt = tuple(prompt_ids)
        self.asked[prompt] += 1
        seed = hash((self.config.seed, self.replica_rank, self.version, self.asked[prompt], prompt))
        request = Request(
            prompt=list(prompt),
            images=image_data or [],
            limit=sampling_params.get("max_tokens", self.config.response_length),
            temperature=sampling_params["temperature"],
            random=torch.Generator().manual_seed(seed),
        )
        answer = asyncio.get_running_loop().create_future()
        self.waiting.append((request, answer))
        async with self.model_lock:
            while not answer.done():
                await self._serve_oldest()
        output = await answer
        if not sampling_params.get("logprobs"):
            output.log_probs = None
        return output

    async def _serve_oldest(self) -> None:
        size = self.config.max_num_seqs
        requests, answers = zip(*self.waiting[:size], strict=True)
        del self.waiting[:size]
        try:
            replies = await asyncio.to_thread(self.decoder.decode, list(requests), lambda: not self.admitting.is_set())
        except Exception as error:  # noqa: BLE001  (each caller raises it)
            for answer in answers:
                answer.set_exception(error)
        else:
            for answer, reply in zip(answers, replies, strict=True):
                answer.set_result(self._output(reply))

    def _output(self, reply: Reply) -> TokenOutput:
        return TokenOutput(
            token_ids=reply.tokens,
            log_probs=reply.log_probs,
            stop_reason="completed" if reply.complete else "aborted",
            extra_fields={"global_steps": self.version},
        )

    async def load(self, weights: dict[str, torch.Tensor], version: int) -> None:
        async with self.model_lock:
            self.decoder.model.load_state_dict(weights)
            self.version = version
            self.asked.clear()

    async def abort_all_requests(self, reject_request: bool = False) -> None:
        """Answer every request with the tokens that it has, and hold new ones until `resume_generation`."""
        self.admitting.clear()
        while self.waiting:
            _, answer = self.waiting.pop()
            answer.set_result(self._output(Reply([], [], complete=False)))
        async with self.model_lock:  # the batch that is being decoded stops at its next token
            pass

    async def resume_generation(self) -> None:
        self.admitting.set()
