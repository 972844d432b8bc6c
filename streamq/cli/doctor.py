"""`streamq doctor`: what this machine has for each path, and the remedy for what it lacks."""

from __future__ import annotations

import contextlib
import mmap
import platform
import resource
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

import streamq
from streamq.cli.verify import verify_engine
from streamq.devices import PAGE_BYTES, Device, export_block, list_devices, register_host, unregister_host
from streamq.devices.collective import obstacle
from streamq.devices.vendors import VENDORS, Vendor
from streamq.errors import DeviceError, PathError, StreamqError
from streamq.net import fabric
from streamq.paths.router import Router, plugins
from streamq.sizes import MiB, format_size
from streamq.tiers.host_memory import free_huge_bytes
from streamq.tiers.pages import address_of


class Finding(NamedTuple):
    subject: str
    state: str
    remedy: str | None = None


def report(cards: Sequence[Device]) -> Iterator[str]:
    """`cards` are those to try out: opening one takes seconds. It raises if no engine works here."""
    versions = {"streamq": streamq.__version__, "Python": platform.python_version(), "torch": str(torch.__version__)}
    versions |= {**(cards[0].vendor.versions() if cards else {}), "Linux": f"{platform.release()} {platform.machine()}"}
    yield ", ".join(f"{name} {number or 'unknown'}" for name, number in versions.items())
    engine = Finding("engine", f"starts with memory={format_size(verify_engine())}, and samples come back intact")
    sections = {"This host": [engine, *_host_memory()], "Devices": _devices(), "Paths": _paths(cards)}
    for title, findings in sections.items():
        yield f"\n{title}"
        for subject, state, remedy in findings:
            yield f"  {subject:<14} {state}"
            if remedy is not None:
                yield f"  {'':<14} remedy: {remedy}"


def _devices() -> list[Finding]:
    found = [Finding(str(card), f"{card.name}, {format_size(card.memory_bytes)}") for card in list_devices()]
    return found or list(map(_absence, VENDORS.values()))


def _absence(vendor: Vendor) -> Finding:
    try:
        vendor.load()
    except DeviceError as error:
        return Finding(vendor.kind, f"none ({error.__cause__})", vendor.remedy)
    return Finding(vendor.kind, "none", f"check {vendor.visible_variable}, or {vendor.remedy}")


def _host_memory() -> Iterator[Finding]:
    if huge_bytes := free_huge_bytes():
        yield Finding("huge pages", f"{format_size(huge_bytes)} free: an engine whose memory= fits will use them")
    else:
        remedy = "`sysctl vm.nr_hugepages=N`, with one page for every 2 MiB of memory=, and 32 more for staging"
        yield Finding(
            "huge pages", "none reserved: the arena asks for transparent ones instead (Linux 6.1 and later)", remedy
        )
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    if limit == resource.RLIM_INFINITY:
        yield Finding("locked memory", "unlimited")
    else:
        remedy = "`ulimit -l unlimited`, or `--ulimit memlock=-1` for a container"
        yield Finding("locked memory", f"at most {format_size(limit)}, which some drivers apply to pinning", remedy)


def _paths(cards: Sequence[Device]) -> Iterator[Finding]:
    yield Finding("shm", "usable")
    if cards:
        yield from (_pinning(cards[0]), _ipc(cards[0]), _collective(cards))
    else:
        yield Finding("card paths", "h2d, d2h, ipc and collective need a device")
    yield _fabric(cards)
    for name, entry in plugins().items():
        try:
            Router([name]).close()
            yield Finding(name, f"loaded from {entry.value}")
        except PathError as error:
            yield Finding(name, str(error), f"repair or uninstall the package that has {entry.module}")


def _fabric(cards: Sequence[Device]) -> Finding:
    """It starts no transfer engine, since that would listen on every interface."""
    try:
        fabric.load()
    except PathError as error:
        state, _, remedy = str(error).rpartition(": ")
        return Finding("fabric", f"not usable: {state}", remedy)
    usable, refusals = [], []
    for kind in ("ascend", "rdma", "tcp"):
        try:
            fabric.check(spec := fabric.Spec(kind))
            usable.append(spec)
        except StreamqError as error:
            refusals.append(str(error))
    if not usable:
        return Finding("fabric", "not usable", refusals[-1])
    state = f"usable, with fabric={' or '.join(repr(spec.kind) for spec in usable)}"
    if usable[0].kind == "tcp":
        return Finding("fabric", f"{state} only, which is for tests", "; or ".join(refusals))
    if cards and not fabric.reaches(usable[0], kind := cards[0].vendor.kind):
        return Finding("fabric", f"{state}, through pinned staging only", f"install Mooncake's wheel for {kind}")
    return Finding("fabric", state)


def _pinning(card: Device) -> Finding:
    with contextlib.closing(mmap.mmap(-1, PAGE_BYTES)) as page:
        address = address_of(memoryview(page))
        if not register_host(card, address, PAGE_BYTES):
            state = "usable through pinned staging only: shared memory cannot be pinned, which costs a host copy"
            return Finding("h2d, d2h", state, card.vendor.pinning_remedy)
        unregister_host(card, address)
    return Finding("h2d, d2h", "usable, straight from and into pinned shared memory")


def _ipc(card: Device) -> Finding:
    try:
        export_block(card, card.allocate(MiB), card.stream())
    except DeviceError as error:
        return Finding("ipc", f"not usable: {error}", card.vendor.ipc_remedy)
    return Finding("ipc", "usable")


def _collective(cards: Sequence[Device]) -> Finding:
    vendor = cards[0].vendor
    if not vendor.has_backend():
        return Finding("collective", f"not usable: there is no {vendor.backend_name}", vendor.remedy)
    if vendor.load().device_count() < 2:
        return Finding("collective", "needs a second card, here or in the peer", f"check {vendor.visible_variable}")
    if why_not := obstacle(cards[0]):
        return Finding("collective", f"not in use: {why_not}")
    return Finding("collective", f"usable, by {vendor.backend_name}")
