"""What the timed loops share."""

import re
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from time import perf_counter
from typing import Any

Open = Callable[..., AbstractAsyncContextManager[Any]]
Measured = AsyncIterator[tuple[str, str, list[float]] | tuple[str, str, list[float], str]]


async def repeat(once: Callable[[], Awaitable[Any]], quick: bool, warmups: int, least: int, fill_s: float) -> list[Any]:
    """Results of `once` after a warm-up: at least `least`, and as many more as fit in `fill_s`."""
    if quick:
        warmups, least, fill_s = (warmups + 1) // 2, max(1, least // 3), fill_s / 5
    for _ in range(warmups):
        await once()
    results, deadline = list[Any](), perf_counter() + fill_s
    while len(results) < least or perf_counter() < deadline:
        results.append(await once())
    return results


async def timed(work: Awaitable[Any]) -> tuple[Any, float]:
    start = perf_counter()
    return await work, perf_counter() - start


def memory_bytes(pid: int, counter: str) -> int:
    [kib] = re.findall(rf"{counter}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(kib) << 10
