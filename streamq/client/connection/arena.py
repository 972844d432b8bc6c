"""This process's view of an engine's arena."""

from __future__ import annotations

import weakref

from streamq.paths.driver import Pages
from streamq.protocol.messages import InArena, Welcome
from streamq.tiers.pages import map_arena, write_protect


class ArenaMapping:
    def __init__(self, fd: int, nbytes: int, chunk_bytes: int) -> None:
        self._chunk_bytes = chunk_bytes
        self.writable = map_arena(fd, nbytes)
        # Users' views come from a second mapping that the kernel write-protects, so that a stray write kills the
        # process that made it instead of garbling a sample. torch would warn about a buffer that says it is read-only.
        self.protected = map_arena(fd, nbytes)
        write_protect(self.protected)

    def pages(self, extent: InArena) -> Pages | None:
        return Pages(self.writable, extent.offset, self._chunk_bytes, extent.epoch) if extent.epoch else None


_mappings: weakref.WeakValueDictionary[str, ArenaMapping] = weakref.WeakValueDictionary()


def mapping_of(welcome: Welcome, fd: int) -> ArenaMapping:
    """One mapping serves all of a process's connections to an engine, so each page faults in once."""
    return _mappings.get(welcome.engine) or _mappings.setdefault(
        welcome.engine, ArenaMapping(fd, welcome.arena_bytes, welcome.chunk_bytes)
    )
