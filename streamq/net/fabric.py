"""Mooncake Transfer Engine, as far as streamq uses it: one side registers memory, and the other reads it."""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import json
import math
import os
import re
import socket
import threading
import weakref
from collections.abc import Iterable, Iterator
from functools import cache
from types import ModuleType
from typing import NamedTuple

from streamq.address import format_tcp
from streamq.errors import PathError, UsageError
from streamq.sizes import MiB

# A queue of more than 1024 entries for one peer overflows, and that peer is then out of reach for good.
ENTRIES_PER_CALL = 256
_CALLS_PER_PEER = 4
_BYTES_PER_CALL = 64 * MiB  # Mooncake's timeout is for a whole call, however well it is going
_BYTES_PER_ENTRY = 4 * MiB  # over TCP, an entry keeps to one of the peer's connections
ASCEND_ALIGN = 2 * MiB  # HCCS takes a card's memory only from such a boundary
_RDMA_DEVICES = "/sys/class/infiniband"
_SPEC = re.compile(r"tcp|ascend|rdma(:[\w.-]+(,[\w.-]+)*)?")

Entry = tuple[int, int, int]  # an address here, one at the peer, a length

_starting = threading.Lock()
_open: weakref.WeakSet[Transport] = weakref.WeakSet()


class Spec(NamedTuple):
    """What `fabric=` asks for."""

    kind: str
    nics: str = ""


def parse_fabric(fabric: object) -> Spec | None:
    if fabric is None or fabric == "off":
        return None
    if not isinstance(fabric, str) or not _SPEC.fullmatch(fabric):
        raise UsageError(f"fabric={fabric!r} must be 'rdma', 'rdma:NIC,NIC', 'ascend', 'tcp' or 'off'")
    return Spec(*fabric.split(":"))


def _rdma_nics() -> list[str]:
    return sorted(os.listdir(_RDMA_DEVICES)) if os.path.isdir(_RDMA_DEVICES) else []


@cache
def load() -> ModuleType:
    """Importing it opens no port."""
    try:
        with _environment({"MC_LOG_LEVEL": "ERROR"}, {}):
            return importlib.import_module("mooncake.engine")
    except ImportError as error:
        raise PathError(
            f"Mooncake Transfer Engine cannot be loaded ({error}): install 'streamq[fabric]', or Mooncake's wheel for "
            "your cards, and the system's libibverbs, libnuma and libcurl"
        ) from None


def check(spec: Spec) -> None:
    """Mooncake picks its transport by itself, and silently: refuse where that would not be the one asked for."""
    load()
    if "MC_SLICE_TIMEOUT" in os.environ:
        raise UsageError("unset MC_SLICE_TIMEOUT: with it, a read can succeed while an earlier try is still in flight")
    if spec.kind != "tcp" and "MC_FORCE_TCP" in os.environ:
        raise UsageError(f"fabric={spec.kind!r} contradicts MC_FORCE_TCP: unset that, or ask for 'tcp'")
    if spec.kind == "ascend":
        _ascend_runtime()
    if spec.kind == "rdma" and not ((nics := _rdma_nics()) and set(filter(None, spec.nics.split(","))) <= set(nics)):
        raise PathError(f"the fabric needs {spec.nics or 'an RDMA device'}, but {_RDMA_DEVICES} has {nics or 'none'}")


def reaches(spec: Spec, vendor: str) -> bool:
    """Whether Mooncake can address a vendor's cards. A build that cannot would take their memory for the host's."""
    return spec.kind == "ascend" if vendor == "npu" else bool(getattr(load(), "SUPPORT_CUDA", False))


def bind_first_npu() -> None:
    """For a process without torch. Ascend's fabric serves even host memory through a card."""
    runtime = _ascend_runtime()
    runtime.aclInit(None)  # it fails if it was called before
    if code := runtime.aclrtSetDevice(0):
        raise PathError(f"the fabric needs an NPU, and opening the first gave {code}: check ASCEND_RT_VISIBLE_DEVICES")


def _ascend_runtime() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libascendcl.so")
    except OSError as error:
        raise PathError(f"fabric='ascend' needs CANN ({error}): source its set_env.sh") from None


def _ascend_settings(port: int) -> dict[str, str | None]:
    """HIXL registers only host memory that CANN allocated, so the arena goes through its pool of buffers instead."""
    return {
        "ASCEND_BUFFER_POOL": "4:8",  # of 8 MB each. Both ends must agree
        "ASCEND_LOCAL_COMM_RES": "",  # or Mooncake picks the newer of HIXL's engines, which has no such pool
        "ASCEND_USE_ASYNC_TRANSFER": None,  # nor has this mode
        "ASCEND_GLOBAL_RESOURCE_CONFIG": json.dumps({"comm_resource_config.listen_port": str(port)}),
    }


@contextlib.contextmanager
def _environment(defaults: dict[str, str], required: dict[str, str | None]) -> Iterator[None]:
    """Mooncake is configured by the environment alone. Other users of it, such as vLLM, must not inherit ours."""

    def apply(settings: dict[str, str | None]) -> None:
        for name, value in settings.items():
            os.environ.pop(name, None) if value is None else os.environ.update({name: value})

    with _starting:
        ours = {name: value for name, value in defaults.items() if name not in os.environ} | required
        theirs = {name: os.environ.get(name) for name in ours}
        apply(ours)
        try:
            yield
        finally:
            apply(theirs)


def calls(entries: Iterable[Entry]) -> Iterator[list[Entry]]:
    call, total = list[Entry](), 0
    for local, remote, nbytes in entries:
        for skip in range(0, nbytes, _BYTES_PER_ENTRY):
            call.append((local + skip, remote + skip, step := min(nbytes - skip, _BYTES_PER_ENTRY)))
            total += step
            if len(call) == ENTRIES_PER_CALL or total >= _BYTES_PER_CALL:
                yield call
                call, total = [], 0
    if call:
        yield call


class Transport:
    """One transfer engine. It listens on every interface, with no credentials, until it is closed."""

    def __init__(self, spec: Spec, host: str, timeout_s: float) -> None:
        """`host` is how peers reach this one."""
        check(spec)
        if ":" in host and "MC_USE_IPV6" not in os.environ:
            raise UsageError(f"the fabric on {host} needs MC_USE_IPV6=1 in the environment, before Mooncake is loaded")
        mooncake = load()
        timeout_ms, name = str(math.ceil(1000 * timeout_s)), format_tcp(host, 0)[len("tcp://") : -len(":0")]
        defaults = {"MC_TRANSFER_TIMEOUT": str(math.ceil(timeout_s))}
        defaults |= {"ASCEND_CONNECT_TIMEOUT": timeout_ms, "ASCEND_TRANSFER_TIMEOUT": timeout_ms}
        required: dict[str, str | None] = {"MC_FORCE_TCP": "1"} if spec.kind == "tcp" else {}
        if spec.kind == "ascend":
            # A card's ports cannot be searched. The number of a port held here is that of no other engine of this host.
            held = socket.socket()
            self._release_port = weakref.finalize(self, held.close)
            held.bind(("127.0.0.1", 0))
            required = _ascend_settings(held.getsockname()[1])
        with _environment(defaults, required):
            self._engine = mooncake.TransferEngine()
            if self._engine.initialize(name, "P2PHANDSHAKE", spec.kind, spec.nics):
                del self._engine
                raise PathError(f"Mooncake cannot start {spec.kind} on {host}: its reason is on standard error")
        self.spec = spec
        self.peer = f"{name}:{self._engine.get_rpc_port()}"
        self.failed = False
        self._registered: set[int] = set()
        self._turns: dict[str, threading.Semaphore] = {}
        _open.add(self)

    def register(self, address: int, nbytes: int) -> bool:
        """Pin a range, which faults its pages in, and open it to the network. It may overlap no other.

        On Ascend, a card's memory must be registered before the first read, by this engine or from it.
        """
        if self._engine.register_memory(address, nbytes):
            return False
        self._registered.add(address)
        return True

    def unregister(self, address: int) -> None:
        if address in self._registered:
            self._registered.remove(address)
            self._engine.unregister_memory(address)

    def read(self, peer: str, entries: Iterable[Entry]) -> None:
        """Blocking, for any thread. Each entry lies in one registered range at either end.

        After an error the bytes can still land, at any time until `close` has returned.
        """
        turns = self._turns.setdefault(peer, threading.Semaphore(_CALLS_PER_PEER))
        for call in calls(entries):
            with turns:
                if self.failed:
                    raise PathError("another read on the same transfer engine has failed")
                if self._engine.batch_transfer_sync_read(peer, *map(list, zip(*call, strict=True))):
                    self.failed = True
                    raise PathError(f"a read from {peer} was refused, cut off or timed out")

    def close(self) -> None:
        """The one fence that Mooncake has: no byte lands or is served afterwards. No other call may be under way.

        Unregistering stops a NIC, and destroying the engine joins its threads. That holds the GIL for up to a second.
        """
        if self.spec.kind == "ascend":  # HIXL forbids unregistering while a peer is connected, and its end does both
            self._engine = None
            self._registered.clear()
            self._release_port()
        for address in list(self._registered):
            self.unregister(address)
        self._engine = None

    def _disown(self) -> None:
        """In a fork's child, unregistering would hit the parent, and the destructor would wait for absent threads."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._engine))
        self._registered.clear()


def _after_fork() -> None:
    global _starting
    _starting = threading.Lock()
    for transport in _open:
        transport._disown()


os.register_at_fork(after_in_child=_after_fork)
