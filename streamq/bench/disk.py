"""The disk under test, as a system's process sees it."""

import contextlib
import ctypes
import os
from pathlib import Path

DIRECTORY = Path("disk")
"""A link in the working directory, which the runner points at an empty directory under `--directory`."""


def sync() -> None:
    """One syncfs, which is far cheaper than an fsync of each file for a system that writes thousands."""
    descriptor = os.open(DIRECTORY, os.O_RDONLY)
    try:
        if ctypes.CDLL(None, use_errno=True).syncfs(descriptor):
            raise OSError(ctypes.get_errno(), "syncfs failed")
    finally:
        os.close(descriptor)


def drop_cached_pages() -> None:
    """Only clean pages go, so `sync` comes first."""
    for path in filter(Path.is_file, DIRECTORY.rglob("*")):
        with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
