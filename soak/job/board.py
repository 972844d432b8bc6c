"""What the job's processes share outside streamq, in the place of collectives and of the model's weights."""

import asyncio
import mmap
from collections.abc import Callable

from soak.job.plan import ACCUMULATION, RANKS_MAX

_MODEL, _IS_READY, _RANKS = 0, 1, 2


class Board:
    """One for each life of the job. Each change is one store to a word, so a kill leaves none half made."""

    def __init__(self, world_size: int, version: int) -> None:
        self.world_size = world_size
        self._words = memoryview(mmap.mmap(-1, 8 * (_RANKS + RANKS_MAX))).cast("q")
        self._words[_MODEL] = version  # with the number of steps in the upper half

    @property
    def version(self) -> int:
        return self._words[_MODEL] & 0xFFFFFFFF

    def open(self) -> None:
        self._words[_IS_READY] = 1

    @property
    def is_open(self) -> bool:
        return bool(self._words[_IS_READY])

    def arrive(self, rank: int, step: int) -> None:
        self._words[_RANKS + rank] = max(self._words[_RANKS + rank], step + 1)

    def have_all_arrived(self, step: int) -> bool:
        return all(self._words[_RANKS + rank] > step for rank in range(self.world_size))

    def has_learned(self, step: int) -> bool:
        return self._words[_MODEL] >> 32 > step

    def learn(self, step: int) -> None:
        self._words[_MODEL] = (step + 1) << 32 | self.version + ((step + 1) % ACCUMULATION == 0)


async def until(condition: Callable[[], bool]) -> None:
    while not condition():
        await asyncio.sleep(0.01)
