"""What clients can follow from a cursor: a stream's tags, and its drops."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from operator import attrgetter
from typing import cast

from streamq.engine.catalog.samples.heap import LIGHT_TAG_BYTES, sent_bytes
from streamq.engine.catalog.samples.sample import Sample
from streamq.engine.slices import Work, empty, is_long, ordered, slices
from streamq.protocol.messages import Drop, Drops, TagChanges, Tags

_CHANGES_KEPT_MIN = 65536
_DROPPED_KEYS_MAX = 65536

SendPart = Callable[[dict[str, Tags], list[str]], None]  # of a listing: tags by key, and keys that were removed


class TagLog:
    """The latest changes to keys and tags. It costs nothing until somebody has listed the stream."""

    def __init__(self) -> None:
        self.active = False
        self.epoch = ""  # changes with a restart or a restore, so that a cursor from before is known for one
        self._seq = 0
        self._keys: deque[str] = deque()  # not a dict, whose growth would stop the loop
        self._removals: deque[bool] = deque()  # for each of those

    @property
    def cursor(self) -> str:
        return f"{self.epoch}:{self._seq}"

    def note(self, key: str, samples: int, *, removed: bool = False) -> None:
        self._seq += 1
        self._keys.append(key)
        self._removals.append(removed)
        for _ in range(min(len(self._keys) - 2 * max(samples, _CHANGES_KEPT_MIN), 4)):
            self._keys.popleft()
            self._removals.popleft()

    def since(self, cursor: str | None, samples: Mapping[str, Sample], send: SendPart) -> Work[TagChanges]:
        """Everything, if the cursor is not one that it can go on from."""
        self.active = True
        epoch, _, number = (cursor or "").partition(":")
        if (
            epoch != self.epoch
            or not number.isdecimal()
            or not 0 <= (count := self._seq - int(number)) <= len(self._keys)
        ):
            return TagChanges((yield from list_in_parts(samples.values(), send)), [], self.cursor, True)
        recent: dict[str, bool] = {}  # the latest first, each with whether it has been removed since
        for some in slices(islice(zip(reversed(self._keys), reversed(self._removals), strict=True), count)):
            for key, is_removal in some:
                recent[key] = is_removal or recent.get(key, False)
            yield len(some)
        removed: list[str] = []

        def found() -> Iterator[Sample | None]:
            for key, was_removed in reversed(recent.items()):
                removed.extend([key] * was_removed)
                if is_long(len(removed)):
                    send({}, removed.copy())
                    removed.clear()
                yield samples.get(key)

        changed = yield from ordered(found(), attrgetter("seq"), bool)
        return TagChanges(
            (yield from list_in_parts(cast(Iterator[Sample], changed), send)), removed, self.cursor, False
        )

    def clear(self) -> Work[None]:
        return empty(self._keys)


def list_in_parts(samples: Iterable[Sample], send: SendPart) -> Work[dict[str, Tags]]:
    """Their tags, by key. All but the last slice are sent ahead."""
    part: dict[str, Tags] = {}
    for some in slices(samples):
        if part:
            send(part, [])
        part = {sample.key: sample.tags or {} for sample in some}
        yield len(some)
    return part


def _keys_of(drop: Drop) -> int:
    """Heavy tags count as more keys, so the log is bounded in bytes too."""
    return 1 + max(len(drop.keys), sent_bytes(drop.tags) // LIGHT_TAG_BYTES)


class DropLog:
    """The latest drops, numbered from the stream's first."""

    def __init__(self, recent: Iterable[Drop] = (), count: int = 0) -> None:
        self.recent = deque(recent)
        self.count = count
        self._keys = sum(map(_keys_of, self.recent))

    def add(self, drop: Drop) -> None:
        self.recent.append(drop)
        self.count += 1
        self._keys += _keys_of(drop)
        while self._keys > _DROPPED_KEYS_MAX and len(self.recent) > 1:
            self._keys -= _keys_of(self.recent.popleft())

    def since(self, cursor: int) -> Drops:
        wanted = max(self.count - cursor, 0)
        drops = list(islice(reversed(self.recent), wanted))[::-1]
        return Drops(drops, self.count, wanted - len(drops))
