"""What clients can follow from a cursor: a stream's tags, and its drops."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Mapping
from itertools import islice, takewhile

from streamq.engine.catalog.samples.sample import Sample
from streamq.protocol.messages import Drop, Drops, Listing

_CHANGES_KEPT_MIN = 65536
_DROPPED_KEYS_MAX = 65536


class TagLog:
    """The latest change to each key. It costs nothing until somebody has listed the stream."""

    def __init__(self) -> None:
        self.active = False
        self.epoch = ""  # changes with a restart or a restore, so that a cursor from before is known for one
        self._seq = self._floor = 0
        self._changes: dict[str, tuple[int, int]] = {}  # its latest change, and latest removal; oldest first

    @property
    def cursor(self) -> str:
        return f"{self.epoch}:{self._seq}"

    def note(self, key: str, samples: int, *, removed: bool = False) -> None:
        self._seq += 1
        _, removed_at = self._changes.pop(key, (0, 0))
        self._changes[key] = self._seq, self._seq if removed else removed_at
        if len(self._changes) > 2 * max(samples, _CHANGES_KEPT_MIN):
            entries = iter(self._changes.items())
            self._floor = next(islice(entries, len(self._changes) // 2, None))[1][0]
            self._changes = dict(entries)

    def since(self, cursor: str | None, samples: Mapping[str, Sample]) -> Listing:
        """Everything, if the cursor is not one that it can go on from."""
        self.active = True
        epoch, _, number = (cursor or "").partition(":")
        if epoch != self.epoch or not number.isdecimal() or not self._floor <= (seq := int(number)) <= self._seq:
            return Listing({key: sample.tags or {} for key, sample in samples.items()}, [], self.cursor, True)
        recent = list(takewhile(lambda entry: entry[1][0] > seq, reversed(self._changes.items())))
        changed = sorted((samples[key] for key, _ in recent if key in samples), key=lambda sample: sample.seq)
        removed = [key for key, (_, removed_at) in reversed(recent) if removed_at > seq]
        return Listing({sample.key: sample.tags or {} for sample in changed}, removed, self.cursor, False)


class DropLog:
    """The latest drops, numbered from the stream's first."""

    def __init__(self, recent: Iterable[Drop] = (), count: int = 0) -> None:
        self.recent = deque(recent)
        self.count = count
        self._keys = sum(len(drop.keys) + 1 for drop in self.recent)

    def add(self, drop: Drop) -> None:
        self.recent.append(drop)
        self.count += 1
        self._keys += len(drop.keys) + 1
        while self._keys > _DROPPED_KEYS_MAX and len(self.recent) > 1:
            self._keys -= len(self.recent.popleft().keys) + 1

    def since(self, cursor: int) -> Drops:
        wanted = max(self.count - cursor, 0)
        drops = list(islice(reversed(self.recent), wanted))[::-1]
        return Drops(drops, self.count, wanted - len(drops))
