"""Samples that have left a stream, and whose rows are still lent: those of `keep_last`, and those yet to be recorded.

None of this is journalled, so a restart or a restore forgets them.
"""

from __future__ import annotations

from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from streamq.engine.catalog.samples.sample import Sample
from streamq.engine.catalog.unit import Unit

STALLED_S = 10.0  # a recorder that has not asked for this long no longer holds writers back
_STEP_MAX = 1024  # samples that give way at a time


@dataclass(eq=False, slots=True)
class Tap:
    """One recorder's queue. It gets each sample once, when nothing more will be written to it."""

    asked_at: float
    queue: deque[Sample] = field(default_factory=deque)
    early: set[Sample] = field(default_factory=set)  # that it has had, and might meet again
    missed: int = 0
    until: int | None = None  # once it is ending: the last write whose sample it wants


class Recent:
    def __init__(self, lend: Callable[[Sample], None], unlend: Callable[[Sample], None]) -> None:
        self._lend = lend
        self._unlend = unlend
        self.limit = 0
        self.all_tasks = 0  # as bits
        self.last: OrderedDict[str, Sample] = OrderedDict()  # oldest first
        self.taps: list[Tap] = []

    def __bool__(self) -> bool:
        return bool(self.last) or any(tap.queue for tap in self.taps)

    def keep(self, sample: Sample) -> None:
        """Every task is done with it, and it is about to be removed."""
        self.forget([sample.key])
        self._lend(sample)
        self.last[sample.key] = sample
        if len(self.last) > self.limit:
            self._unlend(self.last.popitem(last=False)[1])

    def forget(self, keys: Iterable[str]) -> None:
        for key in keys if self.last else ():
            if key in self.last:
                self._unlend(self.last.pop(key))

    def record(self, sample: Sample, *, leaving: bool) -> None:
        for tap in self.taps:
            if tap.until is not None and sample.seq > tap.until:
                continue
            if sample not in tap.early:
                self._lend(sample)
                tap.queue.append(sample)
            (tap.early.discard if leaving and tap.until is None else tap.early.add)(sample)

    def own_units(self) -> set[Unit]:
        """Those that no other sample refers to."""
        counts = Counter(unit for sample in self.last.values() for unit, _ in sample.rows())
        return {unit for unit, count in counts.items() if count == unit.live}

    def give_way(self, now: float) -> bool:
        """Let go of some of the oldest, and return whether there were any. A recorder that is running loses none."""
        if self.last:
            for _ in range(_step(len(self.last))):
                self._unlend(self.last.popitem(last=False)[1])
            return True
        stalled = [tap for tap in self.taps if tap.queue and now - tap.asked_at > STALLED_S]
        for tap in stalled:
            for _ in range(_step(len(tap.queue))):
                self._unlend(tap.queue.popleft())
                tap.missed += 1
        return bool(stalled)


def _step(held: int) -> int:
    return min(-(-held // 16), _STEP_MAX)
