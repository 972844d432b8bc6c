"""Remembers that `streamq doctor --verify` has passed the collective path with this machine's driver and libraries."""

from __future__ import annotations

import hashlib
import os
import platform
from pathlib import Path

from streamq.devices.vendors import Vendor

_trusted = False


def trust() -> None:
    """For the doctor's own processes, which must use the path in order to try it."""
    global _trusted
    _trusted = True


def has_passed(vendor: Vendor) -> bool:
    return _trusted or os.path.exists(_mark(vendor))


def note(vendor: Vendor, passed: bool) -> None:
    mark = _mark(vendor)
    if passed:
        mark.parent.mkdir(parents=True, exist_ok=True)
        mark.touch()
    else:
        mark.unlink(missing_ok=True)


def _mark(vendor: Vendor) -> Path:
    """Its name covers the host and the versions, since hosts may share a home and an upgrade voids the proof."""
    machine = hashlib.sha256(repr((platform.node(), vendor.versions())).encode()).hexdigest()[:16]
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "streamq", f"collective-{machine}")
