"""How a process in a Ray job finds the job's engine. Ray is never imported here: a process that is on it has done so.

Every node's store listens at the same Unix name, which follows from the job. So Ray is asked only if that fails.
"""

from __future__ import annotations

import contextlib
import hashlib
import logging
import os
import sys
from collections.abc import Callable
from concurrent import futures
from typing import Any, NamedTuple

from streamq.address import default_address
from streamq.client.connection.link import Endpoint, Link, reconnect
from streamq.deadlines import retry
from streamq.errors import AuthError, EngineUnavailable, UsageError

_log = logging.getLogger(__name__)
_inherited_ray = False
_PREFIX = "streamq-ray-"
_WAKING_S = 10.0  # for a store to start on a node that was idle


class Directions(NamedTuple):
    local: str  # the same on every node
    catalog: str
    key: bytes
    trouble: str | None  # why the asker's node has no store

    def __repr__(self) -> str:
        return f"Directions({self.local!r}, {self.catalog!r})"  # the key stays out of logs


def is_forked_from_ray() -> bool:
    """In such a child Ray looks initialised, but has none of its threads."""
    return _inherited_ray


def job_name() -> str | None:
    """The name of this job's supervisor and of its stores' socket, or None off Ray."""
    ray = sys.modules.get("ray")
    if ray is None or not getattr(ray, "is_initialized", bool)():
        return None
    context = ray.get_runtime_context()
    if (node := context.worker.node) is None:  # Ray Client
        return None
    return _PREFIX + hashlib.sha256(f"{node.session_name} {context.get_job_id()}".encode()).hexdigest()[:16]


def supervisor_of(name: str) -> Any:
    with contextlib.suppress(ValueError):
        return sys.modules["ray"].get_actor(name)


def answer_of(call: Any, timeout_s: float) -> Any:
    """Blocking. Unlike `ray.get`, it does not complain inside an event loop."""
    errors = sys.modules["ray"].exceptions
    try:
        return call.future().result(timeout_s)
    except futures.TimeoutError:
        raise EngineUnavailable(f"streamq's supervisor on Ray has not answered within {timeout_s:g} s") from None
    except errors.RayError as error:
        raise EngineUnavailable(f"streamq on Ray has stopped, or cannot start: {error}") from None


def reach(address: str | None, dial: Callable[[str], Link], timeout_s: float, shares_memory: bool) -> Link:
    """Blocking. Off Ray, and for an engine that is not the job's, this is `dial`."""
    address = address or os.environ.get("STREAMQ_ADDRESS") or None
    name = job_name()
    if (name is None or _inherited_ray) and address is not None and address.startswith(f"ipc://@{_PREFIX}"):
        return _once_awake(dial, address, timeout_s)
    if name is None:
        return dial(address or default_address())
    try:
        return dial(address or f"ipc://@{name}")
    except (AuthError, EngineUnavailable, UsageError):
        supervisor = None if _inherited_ray else supervisor_of(name)
        if supervisor is not None:
            node = sys.modules["ray"].get_runtime_context().get_node_id() if shares_memory else None
            directions = answer_of(supervisor.directions.remote(node, address, timeout_s), 2 * timeout_s)
            if directions is not None:
                return _follow(directions, timeout_s, shares_memory)
        if address is not None:
            raise
    try:
        return dial(default_address())
    except EngineUnavailable:
        with contextlib.suppress(EngineUnavailable):
            if _inherited_ray:
                return _once_awake(dial, f"ipc://@{name}", timeout_s)
        raise EngineUnavailable(
            f"this Ray job has no engine on this node, and none answers at {default_address()}: "
            "start one with streamq.integrations.ray.start()"
        ) from None


def _once_awake(dial: Callable[[str], Link], address: str, timeout_s: float) -> Link:
    """A worker's child cannot ask for a store, but one is started soon after its node has work."""
    patience_s = min(timeout_s, _WAKING_S)
    return retry(lambda: dial(address), patience_s, lambda error: isinstance(error, EngineUnavailable), 0.1)


def _follow(directions: Directions, timeout_s: float, shares_memory: bool) -> Link:
    endpoint = Endpoint(directions.local, timeout_s)
    if shares_memory and directions.trouble is None:
        try:
            return Link(endpoint)
        except EngineUnavailable:  # it is being restarted
            return reconnect(endpoint, give_up=bool)
        except AuthError:
            _log.warning("this node's store belongs to the user who runs Ray, so this client goes over TCP")
    elif shares_memory:
        _log.warning("this node has no store, so this client goes over TCP: %s", directions.trouble)
    return reconnect(Endpoint(directions.catalog, timeout_s, directions.key), give_up=bool)


def _after_fork() -> None:
    global _inherited_ray
    _inherited_ray = getattr(sys.modules.get("ray"), "is_initialized", bool)()


os.register_at_fork(after_in_child=_after_fork)
