"""The job's reward workers and ranks, and its driver, which resumes it and lists its drops."""

import asyncio
import shutil
import time
import zlib
from collections import defaultdict
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import torch

import streamq
from soak import events as e
from soak.job import plan
from soak.job.board import Board, until
from soak.job.plan import ACCUMULATION, BATCH, GROUP, MAX_STALENESS, REWARD_BATCH
from soak.plan import JOB
from soak.workers import PASSING, RETRY_S, Worker

_STEP_S = 0.2
_CHECKPOINT_EVERY = 5  # steps
_DROPS_AGAIN = 512  # are listed each time, since a catalog that dies may take back the latest
_COMMON: dict[str, Any] = {
    "group_by": "uid",
    "group_size": GROUP,
    "group_policy": "drop",
    "ack": "manual",
    "max_attempts": 1000,
    "finish_grace": 5,
    "on_incomplete": "drop",  # an episode that was abandoned before its first turn is incomplete, and not unsealed
}


class _Stage:
    def __init__(self, worker: Worker, board: Board) -> None:
        self._worker, self._board, self._send = worker, board, worker.line.send

    async def _consume(
        self,
        stream: streamq.Stream,
        fields: list[str],
        use: Callable[[streamq.BatchStream], Awaitable[None]],
        **options: Any,
    ) -> None:
        """Until the stream ends. After an error it joins again, which gives back the batch in hand."""
        await until(lambda: self._board.is_open)
        while True:
            try:
                async with stream.consume(fields, **_COMMON, **options) as batches:
                    while True:
                        try:
                            await use(batches)
                        except StopAsyncIteration:
                            return
                        except (streamq.SampleLost, streamq.LeaseExpired) as error:
                            self._worker.tolerate(JOB, error)
            except PASSING as error:
                self._worker.tolerate(JOB, error)
            except streamq.UsageError as error:  # its predecessor's host is cut off, so that death is not yet known
                if "already has a consumer" not in str(error):
                    raise
            await asyncio.sleep(RETRY_S)


class Rewards(_Stage):
    def run(self) -> None:
        self._worker.run([(JOB, self._score_all)])

    async def _score_all(self, _: streamq.Client, stream: streamq.Stream) -> None:
        async def score(batches: streamq.BatchStream) -> None:
            batch = await anext(batches)
            rewards = {key: _checksum(row) for key, row in zip(batch.keys, batch["tokens"], strict=True)}
            filtered = [key for key in rewards if plan.is_filtered(int(key))]
            await stream.drop(filtered[::GROUP], reason="filtered")  # one member takes its group along
            left = [key for key in rewards if key not in filtered]
            while left:
                try:
                    await stream.put_many(left, {"reward": torch.tensor([rewards[key] for key in left])}, create=False)
                    break
                except streamq.SampleNotFound as error:
                    left = [key for key in left if key not in error.keys]
            await batch.ack()

        await self._consume(stream, ["prompt", "tokens"], score, task="reward", batch_size=REWARD_BATCH)


class Rank(_Stage):
    def __init__(self, worker: Worker, board: Board, rank: int, checkpoints: Path) -> None:
        super().__init__(worker, board)
        self._rank, self._checkpoints = rank, checkpoints

    def run(self) -> None:
        self._worker.run([(JOB, self._train)])

    async def _train(self, client: streamq.Client, stream: streamq.Stream) -> None:
        name, rank, board = self._worker.name, self._rank, self._board

        async def step(batches: streamq.BatchStream) -> None:
            await stream.advance(version := board.version)
            batch = await anext(batches)
            number = batch.step
            assert number is not None
            self._send(e.Stepped(name, JOB, rank, number, version, _rows(batch)))
            board.arrive(rank, number)
            if rank == 0 and not board.has_learned(number):
                await asyncio.sleep(_STEP_S)
                await until(lambda: board.have_all_arrived(number))
                if number % _CHECKPOINT_EVERY == 0:
                    await self._save(client)
                board.learn(number)
            await until(lambda: board.has_learned(number))
            self._send(e.Acking(name, JOB, rank, number, done=False))
            await batch.ack()
            self._send(e.Acking(name, JOB, rank, number, done=True))

        await self._consume(
            stream,
            ["prompt", "tokens", "logprobs", "reward"],
            step,
            task="train",
            batch_size=BATCH,
            rank=rank,
            world_size=board.world_size,
            max_staleness=MAX_STALENESS,
            batches_per_version=ACCUMULATION,
        )

    async def _save(self, client: streamq.Client) -> None:
        """Every rank has a step in hand, which must come again after a restore."""
        path = self._checkpoints / str(time.monotonic_ns())
        self._send(e.Saving(self._worker.name, JOB))
        try:
            await client.checkpoint(path, streams=[JOB])
        except PASSING as error:
            return self._worker.tolerate(JOB, error)
        self._send(e.Saved(self._worker.name, JOB, str(path), self._board.version))
        for older in set(self._checkpoints.iterdir()) - {path}:
            shutil.rmtree(older)


class Driver(_Stage):
    def __init__(self, worker: Worker, board: Board, checkpoint: str | None) -> None:
        super().__init__(worker, board)
        self._checkpoint = checkpoint
        self._stop = asyncio.Event()

    def run(self) -> None:
        """Until SIGTERM."""
        self._worker.run([(JOB, self._drive)], self._stop)

    async def _drive(self, client: streamq.Client, stream: streamq.Stream) -> None:
        while not self._board.is_open:
            try:
                await self._go_back(client, stream)
            except PASSING as error:
                self._worker.tolerate(JOB, error)
            await asyncio.sleep(RETRY_S)
        cursor, told, is_last = 0, set[tuple[str, str]](), False
        while not is_last:
            is_last = self._stop.is_set()
            drops, cursor, _ = await stream.list_drops(0 if is_last else max(0, cursor - _DROPS_AGAIN))
            listed = {(drop.reason, key) for drop in drops if drop.task == "train" for key in drop.keys}
            by_reason = defaultdict(list)
            for reason, key in listed - told:
                by_reason[reason].append(int(key))
            for reason, ids in by_reason.items():
                for first in range(0, len(ids), e.LOST_IDS_MAX):
                    self._send(e.Dropped(self._worker.name, JOB, reason, ids[first : first + e.LOST_IDS_MAX]))
            told = listed
            await asyncio.sleep(0.5)

    async def _go_back(self, client: streamq.Client, stream: streamq.Stream) -> None:
        """Once the engine knows that the job's earlier processes are dead."""
        stats = (await client.stats())["streams"][JOB]
        if stats["samples_being_made"] or any(task["consumers"] for task in stats["tasks"].values()):
            return
        if self._checkpoint is None:
            await stream.advance(self._board.version, rewind=True)
        else:
            await client.restore(self._checkpoint, streams=[JOB])
        self._board.open()


def _checksum(row: torch.Tensor) -> int:
    return zlib.crc32(row.numpy().tobytes())


def _rows(batch: streamq.Batch) -> list[e.Row]:
    return [
        e.Row(
            int(key),
            batch.tags[row]["uid"],
            batch["tokens"][row].numpy().tobytes(),
            _checksum(batch["prompt"][row]),
            _checksum(batch["logprobs"][row]),
            int(batch["reward"][row]),
            [chunk.version for chunk in batch.chunks("tokens")[row]],
        )
        for row, key in enumerate(batch.keys)
    ]
