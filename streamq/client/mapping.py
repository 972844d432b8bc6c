"""This process's view of an engine's arena."""

from __future__ import annotations

import ctypes
import mmap
import os
import weakref

from streamq.protocol import Welcome
from streamq.tiers.dram import map_arena

_libc = ctypes.CDLL(None, use_errno=True)


def address_of(memory: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


class ArenaMapping:
    def __init__(self, fd: int, nbytes: int) -> None:
        self.writable = memoryview(map_arena(fd, nbytes))
        # Users' views come from a second mapping that the kernel write-protects, so that a stray write kills the
        # process that made it instead of garbling a sample. torch would warn about a buffer that says it is read-only.
        self.protected = memoryview(map_arena(fd, nbytes))
        if _libc.mprotect(ctypes.c_void_p(address_of(self.protected)), ctypes.c_size_t(nbytes), mmap.PROT_READ):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


_mappings: weakref.WeakValueDictionary[str, ArenaMapping] = weakref.WeakValueDictionary()


def mapping_of(welcome: Welcome, fd: int) -> ArenaMapping:
    """One mapping serves all of a process's connections to an engine, so each page faults in once."""
    return _mappings.get(welcome.engine) or _mappings.setdefault(welcome.engine, ArenaMapping(fd, welcome.arena_bytes))
