"""The workers that make episodes, and that take over those which others have abandoned."""

import asyncio
import random
from collections import deque
from collections.abc import Awaitable, Iterable

import torch

import streamq
from soak import events as e
from soak.job import plan
from soak.job.board import Board, until
from soak.job.plan import GROUP
from soak.plan import JOB, Counters
from soak.workers import PASSING, RETRY_S, Worker

_GROUPS_AT_ONCE = 6
_RAISING_SHARE, _DRAFTING_SHARE = 0.1, 0.25  # of the groups
_TURN_S = 0.01, 0.1


class _ToolError(Exception):
    """What an episode raises."""


def _tensor(data: bytes, dtype: torch.dtype) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=dtype)


async def _all(calls: Iterable[Awaitable[None]]) -> None:
    """The first error is raised only when all have ended."""
    for error in await asyncio.gather(*calls, return_exceptions=True):
        if error is not None:
            raise error


class Rollouts:
    def __init__(self, worker: Worker, board: Board, numbers: Counters) -> None:
        self._worker, self._board, self._numbers = worker, board, numbers
        self._random = random.Random(worker.seed)
        self._stop = asyncio.Event()
        self._plants = set(worker.settings.plant)
        self._unfinished: set[int] = set()  # rescues that met an error
        self._touched: deque[int] = deque(maxlen=4096)

    def run(self) -> None:
        """Until SIGTERM. Rescues have a client of their own, since streamq tells attempts apart by client."""
        self._worker.run([(JOB, self._generate), (JOB, self._rescue_all)], self._stop)

    async def _generate(self, _: streamq.Client, stream: streamq.Stream) -> None:
        async def groups() -> None:
            while not self._stop.is_set():
                try:
                    async with stream.pace(GROUP, timeout=1) as version:
                        await self._group(stream, version)
                except streamq.Timeout:  # only to look at `_stop`
                    pass
                except _ToolError:
                    self._note("blocks_that_raised")
                except PASSING as error:
                    self._worker.tolerate(JOB, error)
                    await asyncio.sleep(RETRY_S)

        await until(lambda: self._board.is_open)
        tasks = [asyncio.ensure_future(groups()) for _ in range(_GROUPS_AT_ONCE)]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _group(self, stream: streamq.Stream, version: int) -> None:
        worker, first = self._worker, self._numbers.take(GROUP)
        ids = range(first, first + GROUP)
        worker.line.send(e.Prompting(worker.name, JOB, first, applied=False))
        if "loss" in self._plants:
            self._plants.remove("loss")
            return worker.line.send(e.Prompting(worker.name, JOB, first, applied=True))
        prompt = {"prompt": _tensor(plan.prompt(first), torch.uint8)}
        draft = {"draft": [first]} if self._random.random() < _DRAFTING_SHARE else {}
        await stream.put_shared(map(str, ids), {**draft, **prompt}, tags={"uid": first // GROUP}, version=version)
        worker.line.send(e.Prompting(worker.name, JOB, first, applied=True))
        if draft:
            await self._draft(stream, ids)
        raises = self._random.random() < _RAISING_SHARE
        await _all(self._episode(stream, id, raises=raises) for id in ids)

    async def _draft(self, stream: streamq.Stream, ids: range) -> None:
        """Grow a shared value, and then have it cut out of the row that holds the prompt."""
        key = str(self._random.choice(ids))
        try:
            await stream.append(key, {"draft": [key]}, seal=True, create=False)
            [draft] = (await stream.get([key], ["draft"]))["draft"]
            assert draft in ([ids[0], key], [ids[0]]), draft  # the second is after a restore
            self._note("shared_values_grown")
        except (streamq.SampleNotFound, streamq.SampleLost):
            pass
        except streamq.SchemaError as error:
            if "another attempt" not in str(error):
                raise
        await stream.delete(map(str, ids), ["draft"])

    async def _episode(
        self, stream: streamq.Stream, id: int, seen: bytes = b"", *, raises: bool = False, how: str | None = None
    ) -> None:
        """Write the turns after `seen`. Half of the attempts give offsets, and the rest leave that to streamq."""
        attempt, end = self._random.getrandbits(32), plan.bounds(id)[-1]
        gives_offsets = how != "blind" and self._random.random() < 0.5
        while len(seen) < end:
            await asyncio.sleep(self._random.uniform(*_TURN_S))
            if raises and self._random.random() < 0.4:
                raise _ToolError
            turn = self._turn(id, seen, attempt, version := self._board.version)
            try:
                await stream.append(
                    str(id),
                    {"tokens": _tensor(turn, torch.int32), "logprobs": _tensor(plan.logprobs(turn), torch.float32)},
                    offset=len(seen) // 4 if gives_offsets else None,
                    restart=how == "restarted",
                    seal=len(seen + turn) == end,
                    version=version,
                    create=False,
                )
            except streamq.SampleNotFound:  # it was dropped
                return
            except streamq.SchemaError as error:
                if not any(words in str(error) for words in ("another attempt", "is sealed", "neither goes on")):
                    raise
                return self._note("attempts_shut_out")
            if how in ("resumed", "restarted"):
                self._note(f"{how}_episodes")
            seen, how = seen + turn, None

    def _turn(self, id: int, seen: bytes, attempt: int, version: int) -> bytes:
        """A plant does what a faulty engine would, behind the checker's back."""
        if "splice" in self._plants and id % GROUP == 1:
            seen = bytes(len(seen))
        turn = plan.next_turn(id, seen, attempt, version)
        return turn[:-1] + bytes([turn[-1] ^ 1]) if "byte" in self._plants and id % GROUP == 0 else turn

    async def _rescue_all(self, _: streamq.Client, stream: streamq.Stream) -> None:
        await until(lambda: self._board.is_open)
        while self._unfinished or not self._stop.is_set():
            if ids := list(map(int, await stream.list_abandoned())):
                self._worker.line.send(e.Found(self._worker.name, JOB, ids))
            self._unfinished.update(id for id in ids if plan.is_worth_rescuing(id) and not self._stop.is_set())
            await _all(self._rescue(stream, id) for id in list(self._unfinished))
            await asyncio.sleep(self._random.uniform(0, 2 * RETRY_S))

    async def _rescue(self, stream: streamq.Stream, id: int) -> None:
        """A blind attempt starts from the top without saying so, which streamq must refuse if there are turns."""
        how = self._random.choice(["resumed", "restarted", *["blind"] * (id not in self._touched)])
        self._touched.append(id)
        try:
            try:
                seen = (await stream.get([str(id)], ["tokens"]))["tokens"][0] if how == "resumed" else torch.empty(0)
                await self._episode(stream, id, seen.numpy().tobytes(), how=how)
            except streamq.SampleNotFound:  # it has no turn yet, or was dropped
                await self._episode(stream, id)
            except streamq.SampleLost:
                await stream.drop([str(id)], reason="unreadable")
            self._unfinished.remove(id)
        except PASSING as error:
            self._worker.tolerate(JOB, error)

    def _note(self, what: str) -> None:
        self._worker.line.send(e.Happened(self._worker.name, JOB, what))
