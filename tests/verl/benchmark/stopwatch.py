"""Measures how long a process has at least one call to `transfer_queue` under way."""

import functools
import inspect
import threading
import time

import transfer_queue as tq

_CLIENT = ["async_kv_retrieve_meta", "async_kv_retrieve_keys", "async_get_data", "async_put"]
_lock = threading.Lock()
_calls = 0
_seconds = 0.0


def _count(change):
    global _calls, _seconds
    with _lock:
        _calls += change
        if _calls == (change > 0):
            _seconds -= change * time.perf_counter()


def _timed(function):
    def blocking(*args, **kwargs):
        _count(1)
        try:
            return function(*args, **kwargs)
        finally:
            _count(-1)

    async def awaitable(*args, **kwargs):
        _count(1)
        try:
            return await function(*args, **kwargs)
        finally:
            _count(-1)

    return functools.wraps(function)(awaitable if inspect.iscoroutinefunction(function) else blocking)


@functools.cache
def install():
    for owner, names in [(tq, [name for name in tq.__all__ if "kv_" in name]), (tq.TransferQueueClient, _CLIENT)]:
        for name in names:
            setattr(owner, name, _timed(getattr(owner, name)))


def take(*_):
    """The seconds since the last time."""
    global _seconds
    seconds, _seconds = _seconds, 0.0
    return seconds
