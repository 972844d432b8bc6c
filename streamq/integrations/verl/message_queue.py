"""The `MessageQueue` of veRL's `fully_async_policy`, as streams. Samples pass through no actor.

`streamq run --message-queue` puts this module in the place of veRL's. It imports no veRL itself.
"""

from __future__ import annotations

import asyncio
import contextlib
import uuid
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import torch

from streamq import BatchStream, Client
from streamq.compat.attachment import Attachment
from streamq.compat.transfer_queue.lifecycle import attached, init
from streamq.errors import LeaseExpired, SampleNotFound, StreamClosed, UsageError
from streamq.inner.jobs import prefix_of

__all__ = ["MessageQueue", "MessageQueueClient"]
T = TypeVar("T")
_TASK = "train"
_ends: WeakKeyDictionary[Attachment, dict[str, _End]] = WeakKeyDictionary()


class MessageQueue:
    """Names a new queue, and can be pickled. The engine is the drop-in's: it starts here if the job has none."""

    def __init__(self, config: Any = None, max_queue_size: int = 1000) -> None:
        if max_queue_size is None or int(max_queue_size) < 1:
            raise UsageError(f"max_queue_size must be 1 or more, not {max_queue_size!r}")
        self.name, self.max_queue_size = f"message_queue.{uuid.uuid4().hex[:8]}", int(max_queue_size)
        init((config or {}).get("transfer_queue"))

    @classmethod
    def remote(cls, config: Any = None, max_queue_size: int = 1000) -> MessageQueue:
        """As veRL makes its actor."""
        return cls(config, max_queue_size)


class _End:
    """One process's end of a stream. It runs on the client's loop."""

    def __init__(self, client: Client, name: str) -> None:
        self._client, self._name = client, name
        self._batches: BatchStream | None = None
        self._taking = asyncio.Lock()
        self._stream: Any = None

    async def open(self) -> _End:
        self._stream = self._stream or await self._client.stream(self._name, tasks=[_TASK])
        return self

    async def counts(self) -> dict[str, Any]:
        stream = (await self._client.stats())["streams"][self._name]
        task = stream["tasks"][_TASK]
        return {**task, "size": task["held"] - task["leased"], "bytes_written": stream["bytes_written"]}

    async def size(self) -> int:
        size: int = (await self.counts())["size"]
        return size

    async def put(self, sample: Any, most: int | None) -> bool:
        """Returns False if the oldest sample was dropped to make room, or the queue is shut down."""
        raw = type(sample) is bytes
        fields = {
            "raw": torch.from_numpy(np.frombuffer(bytearray(sample), np.uint8)) if raw else None,
            "value": None if raw else [sample],
        }
        try:
            await self._stream.put(uuid.uuid4().hex, fields)
        except StreamClosed:
            return False
        if most is None or await self.size() <= most:
            return True
        for key in list((await self._stream.list_tags()).tags)[:-most]:
            with contextlib.suppress(SampleNotFound, StreamClosed):  # it was taken meanwhile
                await self._stream.mark_failed(key, "the queue was full")
        return False

    async def take(self, wait: bool) -> tuple[Any, int] | None:
        async with self._taking:
            if not wait and not await self.size():
                return None
            if self._batches is None:
                self._batches = self._stream.consume(
                    ["raw", "value"], task=_TASK, batch_size=1, prefetch=0, ack="manual", on_lost="skip"
                )
            async for batch in self._batches:
                raw = batch["raw"][0]
                sample = batch["value"][0][0] if raw is None else raw.numpy().tobytes()
                with contextlib.suppress(LeaseExpired):
                    await batch.ack()
                return sample, await self.size()
            return None

    async def clear(self) -> None:
        await self._stream.delete(list((await self._stream.list_tags()).tags))

    async def finish(self) -> None:
        await self._stream.finish()


class MessageQueueClient:
    """veRL's methods, with their results. It can be pickled, and any thread or event loop may use it."""

    def __init__(self, queue_actor: MessageQueue) -> None:
        self.queue_actor = queue_actor

    async def put_sample(self, sample: Any) -> bool:
        """False if the oldest sample had to be dropped."""
        return await self._acall(lambda end: end.put(sample, self.queue_actor.max_queue_size))

    async def get_sample(self) -> tuple[Any, int] | None:
        """The oldest sample, and the number left. None once the queue is shut down and empty."""
        return await self._acall(lambda end: end.take(wait=True))

    def get_sample_sync(self) -> tuple[Any, int] | None:
        return self._call(lambda end: end.take(wait=True))

    async def put_validate(self, data: Any) -> None:
        await self._acall(lambda end: end.put(data, None), ".validation")

    def get_validate_sync(self) -> Any:
        taken = self._call(lambda end: end.take(wait=False), ".validation")
        return taken and taken[0]

    async def get_queue_size(self) -> int:
        return await self._acall(_End.size)

    def get_queue_size_sync(self) -> int:
        return self._call(_End.size)

    async def get_statistics(self) -> dict[str, Any]:
        return self._statistics(await self._acall(_End.counts))

    def get_statistics_sync(self) -> dict[str, Any]:
        return self._statistics(self._call(_End.counts))

    async def get_memory_usage(self) -> dict[str, Any]:
        counts = await self._acall(_End.counts)
        nbytes = counts["size"] * counts["bytes_written"] // max(counts["admitted"], 1)
        return {
            "queue_samples": counts["size"],
            "estimated_memory_bytes": nbytes,
            "estimated_memory_mb": nbytes / 2**20,
        }

    async def clear_queue(self) -> None:
        await self._acall(_End.clear)

    async def shutdown(self) -> None:
        await self._acall(_End.finish)

    def _statistics(self, counts: dict[str, Any]) -> dict[str, Any]:
        return {
            "queue_size": counts["size"],
            "total_produced": counts["admitted"],
            "total_consumed": counts["acked"],
            "dropped_samples": sum(count for reason, count in counts["dropped"].items() if reason != "deleted"),
            "max_queue_size": self.queue_actor.max_queue_size,
        }

    def _call(self, work: Callable[[_End], Awaitable[T]], suffix: str = "") -> T:
        attachment = attached()
        return attachment.bridge.call(self._on_end(attachment, work, suffix))

    def _acall(self, work: Callable[[_End], Awaitable[T]], suffix: str = "") -> Coroutine[Any, Any, T]:
        attachment = attached()
        return attachment.bridge.acall(self._on_end(attachment, work, suffix))

    async def _on_end(self, attachment: Attachment, work: Callable[[_End], Awaitable[T]], suffix: str) -> T:
        ends, name = _ends.setdefault(attachment, {}), prefix_of(attachment.job) + self.queue_actor.name + suffix
        if name not in ends:
            ends[name] = _End(attachment.client, name)
        return await work(await ends[name].open())
