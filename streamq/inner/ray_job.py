"""The Ray job that this process is in, if any. It never imports Ray: a process that is on Ray has done so."""

from __future__ import annotations

import contextlib
import json
import sys
from typing import Any

from streamq.client.connection.ray_discovery import is_forked_from_ray, job_name

__all__ = ["Stack", "agree_on_job", "announce", "announced", "is_forked_from_ray", "on_ray"]
Stack = contextlib.ExitStack | contextlib.AsyncExitStack
_KV = "ray.experimental.internal_kv"  # Ray's own key-value store, which needs no actor


def on_ray() -> bool:
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized()) and not is_forked_from_ray()


def announce(stack: Stack, arguments: dict[str, Any]) -> None:
    """Blocking. Until `stack` closes, tell the job's workers how to connect to an engine that is not on Ray."""
    _settle(stack, "", json.dumps({name: str(value) for name, value in arguments.items() if name != "token"}))


def agree_on_job(stack: Stack, proposal: str) -> str:
    """Blocking. The name that the Ray job's first process proposed. It holds until that one's `stack` closes."""
    return _settle(stack, ".job", proposal)


def _settle(stack: Stack, suffix: str, value: str) -> str:
    """The job's value for a key: this one, unless another process came first."""
    if (job := job_name()) is None:
        return value
    kv, key = sys.modules[_KV], job + suffix

    def take_back() -> None:
        if job_name() == job:
            kv._internal_kv_del(key)

    while kv._internal_kv_put(key, value, overwrite=False):  # it returns whether there was one already
        if (first := kv._internal_kv_get(key)) is not None:
            return str(first, "utf-8")
    stack.callback(take_back)
    return value


def announced() -> Any:
    """Blocking. The arguments for `connect` that were announced, or None. They never include the token."""
    return json.loads(sys.modules[_KV]._internal_kv_get(job_name()) or "null")
