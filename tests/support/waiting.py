"""Waits for a condition. The limit only ends a test that has failed, so it is generous."""

import asyncio
import inspect
import time

PATIENCE_S = 25


async def _probe(function):
    value = function()
    return await value if inspect.isawaitable(value) else value


async def eventually(condition, timeout=PATIENCE_S):
    """The first true value of `condition()`, which may be async."""
    deadline = time.monotonic() + timeout
    while not (value := await _probe(condition)):
        assert time.monotonic() < deadline, f"still {value!r} after {timeout} s"
        await asyncio.sleep(0.005)
    return value


async def until_equal(function, expected, timeout=PATIENCE_S):
    """Wait until `function()`, which may be async, gives `expected`."""
    deadline = time.monotonic() + timeout
    while (value := await _probe(function)) != expected and time.monotonic() < deadline:
        await asyncio.sleep(0.005)
    assert value == expected


def eventually_sync(condition, timeout=PATIENCE_S, explain=lambda: ""):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still {value!r} after {timeout} s {explain()}"
        time.sleep(0.005)
    return value
