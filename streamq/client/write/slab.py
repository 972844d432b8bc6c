"""Arena space taken ahead of need, so that a put costs one round trip."""

from __future__ import annotations

from typing import Any

from streamq.client.connection.channel import Channel
from streamq.errors import StreamqError
from streamq.protocol import messages as p
from streamq.protocol.calls import OnAnswer
from streamq.sizes import KiB, MiB, round_up
from streamq.units.format import ALIGN

_UNIT_BYTES_MAX = 4 * MiB  # larger units reserve their own space: a round trip costs little beside their copy
_SLAB_BYTES_MIN = 256 * KiB
_UNITS_PER_SLAB = 4
_STEADY_BYTES = MiB  # that slabs grow to, for a writer that keeps using them up


class Slab:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._start = self._end = 0
        self._asking = False
        self._least_bytes = _SLAB_BYTES_MIN
        channel.on_recall = self._give_back

    def peek(self, nbytes: int) -> int | None:
        """Where a unit would go. The space is taken by the `commit` that must follow with no await between."""
        return self._start if nbytes <= self._end - self._start else None

    def commit(self, commit: p.Commit, answer: OnAnswer) -> None:
        """Send a commit, and with it a request for the next slab if this one is nearly spent."""
        start = self._start + commit.nbytes if commit.offset == self._start < self._end else self._start
        expected = commit.nbytes * 5 // 4
        if self._asking or expected <= self._end - start or commit.nbytes > _UNIT_BYTES_MAX:
            self._channel.request((commit, answer))
            self._start = start
            return
        fair_share = self._channel.link.welcome.budget_bytes // 64
        nbytes = round_up(
            max(expected, min(max(_UNITS_PER_SLAB * commit.nbytes, self._least_bytes), fair_share)), ALIGN
        )
        self._least_bytes = min(2 * self._least_bytes, _STEADY_BYTES)

        def granted(offset: Any, _: StreamqError | None) -> None:
            self._asking = False
            if offset is not None:
                self._start, self._end = offset, offset + nbytes

        rest = [(p.GiveBack(start), None)] if start < self._end else []
        self._channel.request((p.TakeSlab(0, nbytes), granted), (commit, answer), *rest)
        self._start = self._end = 0
        self._asking = True

    def _give_back(self) -> None:
        if self._start < self._end:
            self._channel.link.send(p.GiveBack(self._start))
        self._start, self._end, self._least_bytes = 0, 0, _SLAB_BYTES_MIN
