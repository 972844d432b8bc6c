"""Small file systems to fill, in a mount namespace that only this process and its children see."""

import contextlib
import ctypes
import os
from collections.abc import Iterator
from pathlib import Path

_CLONE_NEWNS, _MS_REC, _MS_PRIVATE, _MNT_DETACH = 0x20000, 0x4000, 0x40000, 2
_libc = ctypes.CDLL(None, use_errno=True)


def _checked(result: int) -> None:
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def unshare_mounts() -> None:
    _checked(_libc.unshare(_CLONE_NEWNS))
    _checked(_libc.mount(b"none", b"/", None, ctypes.c_ulong(_MS_REC | _MS_PRIVATE), None))


class Disk:
    def __init__(self, root: Path) -> None:
        self.name, self.directory, self._ballast = root.name, root / "streamq", root / "ballast"

    def fill(self) -> None:
        """Take whatever is free now."""
        with self._ballast.open("ab") as ballast, contextlib.suppress(OSError):  # the engine took some meanwhile
            space = os.fstatvfs(ballast.fileno())
            os.posix_fallocate(ballast.fileno(), ballast.tell(), space.f_bavail * space.f_frsize)

    def free(self) -> None:
        self._ballast.unlink()


@contextlib.contextmanager
def mounted(root: Path, nbytes: int) -> Iterator[Disk]:
    root.mkdir()
    _checked(_libc.mount(b"soak", bytes(root), b"tmpfs", ctypes.c_ulong(0), f"size={nbytes}".encode()))
    try:
        yield Disk(root)
    finally:
        _checked(_libc.umount2(bytes(root), _MNT_DETACH))
        root.rmdir()
