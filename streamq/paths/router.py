"""Finds the drivers, picks the cheapest for each move, and falls back when one fails."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Sequence
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import NamedTuple

from streamq.devices import DeviceFailed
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
from streamq.paths.shm import SharedMemoryPath
from streamq.paths.tcp import TcpPath

_log = logging.getLogger(__name__)
_BUILT_IN: dict[str, Callable[[Lanes], PathDriver]] = {
    "shm": lambda _: SharedMemoryPath(),
    "tcp": TcpPath,
    "h2d": HostToDevicePath,
    "ipc": DeviceIpcPath,
    "collective": CollectivePath,
}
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

    def move(self, route: Route, copies: Sequence[Copy], target: Target) -> Choice:
        offers = {name: self.offer(name, route) for name in self.drivers}
        setbacks = {name: why for name, (until, why) in list(self._failures.items()) if time.monotonic() < until}
        ranked = sorted((name in setbacks, cost, name) for name, (cost, _) in offers.items() if cost is not None)
        for _, _, name in ranked:
            _check_source(route, copies)
            try:
                how = self.drivers[name].move(copies, target)
            except (Unreachable, DeviceFailed):  # the holder's connection is gone, or the card: no path can do better
                raise
            except Declined as error:
                setbacks[name] = f"{name} declined: {error}"
                continue
            except Exception as error:  # noqa: BLE001 - a plug-in may raise anything
                _check_source(route, copies)
                setbacks[name] = f"{name} failed: {error}"
                self._failures[name] = time.monotonic() + _PENALTY_S, setbacks[name]
                # As text: a handler that keeps the record would keep the traceback, and with it slots and links.
                _log.warning("the path %r failed: %s", name, repr(error))
                continue
            _check_source(route, copies)
            passed_over = [why for other, why in setbacks.items() if other != name and offers[other].cost_s is not None]
            return Choice(
                name,
                "; ".join([offers[name].reason, *([how] if isinstance(how, str) else []), *passed_over]),
                route.nbytes,
            )
        why = [f"{name}: {offer.reason}" if offer.cost_s is None else setbacks[name] for name, offer in offers.items()]
        raise PathError(f"no path can move {route.nbytes} bytes from {route.tier} to {route.device} ({'; '.join(why)})")

    def close(self) -> None:
        """Blocking, if a card was used."""
        for name, driver in self.drivers.items():
            try:
                getattr(driver, "close", lambda: None)()
            except Exception as error:  # noqa: BLE001 - a plug-in may raise anything
                _log.warning("the path %r failed to close: %r", name, error)
        self.lanes.close()

    def offer(self, name: str, route: Route) -> Offer:
        try:
            return self.drivers[name].offer(route)
        except Exception as error:  # noqa: BLE001 - a plug-in may raise anything
            return Offer(None, f"its offer failed: {error!r}")
