"""Finds the drivers, picks the cheapest for each move, and falls back when one fails."""

from __future__ import annotations

import inspect
import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any, NamedTuple, TypeVar

from streamq.devices import DeviceFailed, open_device
from streamq.errors import PathError, UsageError
from streamq.net.bulk import Unreachable
from streamq.net.fabric import Spec
from streamq.paths.collective import CollectivePath
from streamq.paths.driver import Copy, Declined, Offer, PathDriver, Route, Target
from streamq.paths.fabric import FabricPath
from streamq.paths.h2d import HostToDevicePath
from streamq.paths.ipc import DeviceIpcPath
from streamq.paths.lanes import Lanes
from streamq.paths.peers import check_owners
from streamq.paths.runs import spelled_out
from streamq.paths.shm import SharedMemoryPath
from streamq.paths.steps import DriverLoop, Steps, finish, outcome
from streamq.paths.tcp import TcpPath
from streamq.threads import thread_pool

T = TypeVar("T")

_log = logging.getLogger(__name__)
_BUILT_IN: dict[str, Callable[[Lanes], PathDriver]] = {
    "shm": lambda _: SharedMemoryPath(),
    "tcp": TcpPath,
    "h2d": HostToDevicePath,
    "ipc": DeviceIpcPath,
    "collective": CollectivePath,
}
_THREADS_MAX = 256  # made only as needed. With few, moves from a frozen peer would hold up all the others
_PENALTY_S = 30.0  # a driver that failed is tried last for this long


class Choice(NamedTuple):
    """Which path moved some of a batch, and why that one."""

    path: str
    reason: str
    nbytes: int


@cache
def plugins() -> dict[str, EntryPoint]:
    entries = entry_points(group="streamq.paths")
    return {entry.name: entry for entry in entries if entry.name not in (*_BUILT_IN, "fabric")}


def _load(name: str, lanes: Lanes, required: bool) -> PathDriver | None:
    try:
        driver: PathDriver = _BUILT_IN[name](lanes) if name in _BUILT_IN else plugins()[name].load()()
    except Exception as error:  # a plug-in may raise anything
        if required:
            raise PathError(f"the path driver {name!r} cannot be loaded: {error!r}") from error
        _log.warning("skipping the path driver %r, which cannot be loaded: %r", name, error)
        return None
    return driver


def _check_source(route: Route, copies: Sequence[Copy]) -> None:
    if route.tier == "hbm":
        check_owners(copies)


def _contained(move: Callable[[], T]) -> T:
    """A `SystemExit`, or asyncio's `CancelledError`, is the driver's failure, and must not end the reader's thread."""
    try:
        return move()
    except BaseException as error:
        if isinstance(error, Exception):
            raise
        raise RuntimeError(f"it raised {error!r}") from error


class Router:
    def __init__(self, paths: Sequence[str] | None = None, fabric: Spec | None = None) -> None:
        known = [*_BUILT_IN, *plugins(), *(["fabric"] if fabric else [])]
        if fabric is None and paths is not None and "fabric" in paths:
            raise UsageError("the fabric path is opt-in: give fabric='rdma', 'ascend' or 'tcp' as well")
        if paths is not None and (not paths or not set(paths) <= set(known)):
            raise UsageError(f"paths={paths!r} must be a list of some of the installed drivers, {known}")
        self.lanes = Lanes()
        names = [name for name in paths or known if name != "fabric"]
        loaded = {name: _load(name, self.lanes, required=paths is not None) for name in names}
        self.fabric = fabric if "fabric" in (paths or known) else None
        if self.fabric is not None:  # it falls back on TCP, so it brings that with it
            loaded |= {"tcp": TcpPath(self.lanes), "fabric": FabricPath(self.lanes, self.fabric)}
        self.drivers = {name: driver for name, driver in loaded.items() if driver is not None}
        self._failures: dict[str, tuple[float, str]] = {}
        self._bidding: dict[tuple[str, object, str], list[str]] = {}
        self._threads = thread_pool("move", _THREADS_MAX)
        self._loop: DriverLoop | None = None
        self._lock = threading.Lock()

    def move(self, route: Route, copies: Sequence[Copy], target: Target, alone: bool = True) -> Steps[Choice]:
        """If it is `alone`, this thread has nothing else to do, and a built-in blocking driver runs in it."""
        offers = {name: self.offer(name, route) for name in self._bidders(route)}
        setbacks = self._setbacks() if self._failures else {}
        ranked = sorted([(name in setbacks, cost, name) for name, (cost, _) in offers.items() if cost is not None])
        for _, _, name in ranked:
            _check_source(route, copies)
            try:
                how = yield from self._run(self.drivers[name], copies, target, alone and name not in plugins())
            except (Unreachable, DeviceFailed):  # the holder's connection is gone, or the card: no path can do better
                raise
            except Declined as error:
                setbacks[name] = f"{name} declined: {error}"
                continue
            except Exception as error:  # noqa: BLE001 - a plug-in may raise anything
                if target.tensor is not None:
                    open_device(target.device).check()
                _check_source(route, copies)
                setbacks[name] = f"{name} failed: {error}"
                self._failures[name] = time.monotonic() + _PENALTY_S, setbacks[name]
                # As text: a handler that keeps the record would keep the traceback, and with it slots and links.
                _log.warning("the path %r failed: %s", name, repr(error))
                continue
            _check_source(route, copies)
            reasons = [offers[name].reason, how] if isinstance(how, str) else [offers[name].reason]
            if setbacks:
                reasons += [setbacks[other] for *_, other in ranked if other != name and other in setbacks]
            return Choice(name, "; ".join(reasons), route.nbytes)
        offers = {name: offers.get(name) or self.offer(name, route) for name in self.drivers}
        why = [f"{name}: {offer.reason}" if offer.cost_s is None else setbacks[name] for name, offer in offers.items()]
        raise PathError(f"no path can move {route.nbytes} bytes from {route.tier} to {route.device} ({'; '.join(why)})")

    def aside(self, steps: Steps[T]) -> Steps[T]:
        """Take steps that may block in another thread."""
        stop: Future[None] = Future()
        return outcome(self._threads.submit(finish, steps, stop), lambda: stop.set_result(None))

    def close(self) -> None:
        """Blocking, if a card was used."""
        for name, driver in self.drivers.items():
            try:
                if inspect.iscoroutinefunction(close := getattr(driver, "close", lambda: None)):
                    finish(self._on_loop(close))
                else:
                    close()
            except Exception as error:  # noqa: BLE001 - a plug-in may raise anything
                _log.warning("the path %r failed to close: %r", name, error)
        self._threads.shutdown()
        with self._lock:
            loop, self._loop = self._loop, None
        if loop is not None:
            loop.close()
        self.lanes.close()

    def _setbacks(self) -> dict[str, str]:
        return {name: why for name, (until, why) in list(self._failures.items()) if time.monotonic() < until}

    def _bidders(self, route: Route) -> list[str]:
        """A built-in driver serves or refuses a route whatever its size, so it refuses each kind only once."""
        if (names := self._bidding.get(kind := (route.tier, route.device, route.distance))) is None:
            names = [name for name in self.drivers if name in plugins() or self.offer(name, route).cost_s is not None]
            self._bidding[kind] = names
        return names

    def _run(self, driver: PathDriver, copies: Sequence[Copy], target: Target, alone: bool) -> Steps[object]:
        if type(driver) is SharedMemoryPath:  # it keeps its threads busy, so there is nothing to overlap
            driver.move(copies, target)
            return None
        if type(driver) is HostToDevicePath:
            return (yield from driver.steps(copies, target))
        if any(copy[0].runs for copy in copies):
            copies = spelled_out(copies)

        def move() -> Any:
            if target.tensor is not None:
                open_device(target.device).bind()
            return driver.move(copies, target)

        if inspect.iscoroutinefunction(driver.move):
            return (yield from self._on_loop(move))
        if alone:
            return move()
        future = self._threads.submit(_contained, move)
        how = yield from outcome(future, future.cancel)
        # A decorator can make an `async def` look like a plain function. Its bytes have yet to move.
        return (yield from self._on_loop(lambda: how)) if inspect.isawaitable(how) else how

    def _on_loop(self, call: Callable[[], Any]) -> Steps[object]:
        with self._lock:
            loop = self._loop = self._loop or DriverLoop()
        return loop.run(call)

    def offer(self, name: str, route: Route) -> Offer:
        try:
            cost_s, reason = self.drivers[name].offer(route)
            return Offer(None if cost_s is None else float(cost_s), str(reason))
        except Exception as error:  # noqa: BLE001 - a plug-in may raise anything
            return Offer(None, f"its offer failed: {error!r}")
