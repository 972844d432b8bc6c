"""What the timed loops share."""

import asyncio
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from time import perf_counter
from typing import Any

Open = Callable[..., AbstractAsyncContextManager[Any]]
Measured = AsyncIterator[tuple[str, str, list[float]] | tuple[str, str, list[float], str]]

TURNS = 5
# Whoever measures in this process holds the baton. The lock is fair, so those who wait for it take turns.
baton = asyncio.Lock()


async def pass_turn() -> None:
    """Returns when everybody else has had a turn."""
    if baton.locked():
        baton.release()
        await baton.acquire()


async def repeat(once: Callable[[], Awaitable[Any]], quick: bool, warmups: int, least: int, fill_s: float) -> list[Any]:
    """Results of `once` after a warm-up: at least `least`, and as many more as fit in `fill_s`.

    They are spread over several turns, so that a slow spell of the machine falls on every system alike.
    """
    if quick:
        warmups, least, fill_s = (warmups + 1) // 2, max(1, least // 3), fill_s / 5
    for _ in range(warmups):
        await once()
    results, turns = list[Any](), min(TURNS, least)
    for turn in range(1, turns + 1):
        await pass_turn()
        deadline = perf_counter() + fill_s / turns
        results.append(await once())
        while len(results) * turns < least * turn or perf_counter() < deadline:
            results.append(await once())
    return results


async def timed(work: Awaitable[Any]) -> tuple[Any, float]:
    start = perf_counter()
    return await work, perf_counter() - start


def memory_bytes(pid: int, counter: str) -> int:
    [kib] = re.findall(rf"{counter}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(kib) << 10
