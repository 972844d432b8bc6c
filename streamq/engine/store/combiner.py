"""What a store sends to the catalog, in as few messages as it can: each costs the catalog more than several commits do.

What is sent in one turn of the loop leaves in one write, with the commits to each stream in one message. While several
clients are writing or acknowledging, a commit or an acknowledgement may also wait for others. It waits for a small
share of the time that its client had been quiet, so one that works in a loop is not slowed. Releases and pings always
linger for a moment. Any other message takes whatever is waiting with it, ahead of itself.
"""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable

from streamq.protocol import cluster as m
from streamq.protocol import messages as p

_SHARE_OF_QUIET = 1 / 16
_WAIT_S_MIN = 0.001  # the loop's timers are no finer
_READER_WAIT_S_MAX = 0.005  # an acknowledgement holds back a batch, and a release some memory
_PING_WAIT_S_MAX = 0.25  # which counts against its client's engine_timeout
_KEYS_MAX = 1024  # that wait, which bounds the catalog's work on one message


class Combiner:
    def __init__(self, write: Callable[[bytearray], None], greeting: bytes) -> None:
        self.nodes = 1  # in the cluster, roughly
        self._write = write
        self._loop = asyncio.get_running_loop()
        self._outbox = bytearray(greeting)
        self._commits: dict[str, m.Commits] = {}  # by stream
        self._streams: dict[int, str] = {}  # by peer, whose commits keep their order
        self._keys = 0
        self._pings: list[tuple[int, int]] = []
        self._timer: asyncio.Handle | None = None
        self._due_at = math.inf
        self._last_peer, self._last_at = 0, -math.inf  # of the latest commit or acknowledgement

    def send(self, message: p.Message, wait_s: float = 0.0) -> None:
        self._frame_combined()
        self._outbox += p.frame(message)
        self._flush_within(wait_s)

    def relay(self, peer: int, request: p.Request, quiet_s: float) -> None:
        """`quiet_s` is the time since that client's last request to the catalog."""
        if type(request) is p.Commit:
            self._commit(peer, request, self._patience_s(peer, quiet_s))
        elif type(request) is p.Settle:
            self.send(m.Up(peer, request), min(self._patience_s(peer, quiet_s), _READER_WAIT_S_MAX))
        else:
            self.send(m.Up(peer, request), _READER_WAIT_S_MAX if type(request) is p.Release else 0.0)

    def ping(self, peer: int, id: int) -> None:
        """Every client pings when answers are slow, which is just when the catalog can least afford a message each."""
        self._pings.append((peer, id))
        self._flush_within(min(m.interval_s(self.nodes), _PING_WAIT_S_MAX))

    def flush(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._frame_combined()
        data, self._outbox, self._timer, self._due_at = self._outbox, bytearray(), None, math.inf
        if data:
            self._write(data)

    def _patience_s(self, peer: int, quiet_s: float) -> float:
        now, wait_s_max = self._loop.time(), m.interval_s(self.nodes)
        has_company = peer != self._last_peer and now - self._last_at < wait_s_max
        self._last_peer, self._last_at = peer, now
        return min(quiet_s * _SHARE_OF_QUIET, wait_s_max) if has_company else 0.0

    def _commit(self, peer: int, commit: p.Commit, wait_s: float) -> None:
        if self._keys + len(commit.keys) > _KEYS_MAX or self._streams.get(peer, commit.stream) != commit.stream:
            self._frame_combined()
            wait_s = 0.0
        if (together := self._commits.get(commit.stream)) is None:
            together = self._commits[commit.stream] = m.Commits([], [])
        together.peers.append(peer)
        together.commits.append(commit)
        self._keys += len(commit.keys)
        self._streams[peer] = commit.stream
        self._flush_within(wait_s)

    def _frame_combined(self) -> None:
        if self._commits:
            self._outbox += b"".join(map(p.frame, self._commits.values()))
            self._commits, self._streams, self._keys = {}, {}, 0
        if self._pings:
            self._outbox += p.frame(m.Pings(self._pings))
            self._pings = []

    def _flush_within(self, wait_s: float) -> None:
        due_at = self._loop.time() + wait_s if wait_s >= _WAIT_S_MIN else 0.0
        if due_at < self._due_at:
            if self._timer is not None:
                self._timer.cancel()
            self._due_at = due_at
            self._timer = self._loop.call_at(due_at, self.flush) if due_at else self._loop.call_soon(self.flush)
