"""The ready samples of a task that has no batching option: the fast path."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from operator import indexOf

from streamq.engine.catalog.batching.ready import ReadySet
from streamq.engine.catalog.ledger import Ledger
from streamq.engine.catalog.samples.sample import Sample
from streamq.engine.catalog.samples.table import Table
from streamq.engine.slices import Work, each, empty
from streamq.protocol.messages import ConsumeOptions


class ReadyQueue(ReadySet):
    """Samples in the order of readiness."""

    def __init__(self, table: Table, ledger: Ledger, position: Callable[[Sample], int]) -> None:
        super().__init__(ConsumeOptions(fields=[]), table, ledger)
        self._table = table
        self._position = position
        self._compacting = False
        self._queue: deque[Sample] = deque()
        self._discarded: set[Sample] = set()  # still queued: removing from the middle would scan the backlog

    def __len__(self) -> int:
        return len(self._queue) - len(self._discarded)

    def __iter__(self) -> Iterator[Sample]:
        return (sample for sample in self._queue if sample not in self._discarded)

    def add(self, samples: Sequence[Sample]) -> None:
        self._queue.extend(samples)

    def restore(self, samples: Sequence[Sample]) -> None:
        """Their places are near the front, so only that is sorted."""
        queue, front = self._queue, list(samples)
        last = max(map(self._position, samples), default=-1)
        while queue and self._position(queue[0]) < last:
            front.append(queue.popleft())
        queue.extendleft(sorted(front, key=self._position, reverse=True))

    def discard(self, samples: Sequence[Sample], ready: Sequence[Sample], reason: str) -> None:
        self._discarded.update(ready)
        for _ in range(min(2 * len(ready), len(self._queue))):
            if self._queue[0] not in self._discarded:
                break
            self._discarded.remove(self._queue.popleft())
        if 2 * len(self._discarded) > len(self._queue) and not self._compacting:
            self._compacting = True
            self._table.later(self._compact())

    def clear(self) -> Work[None]:
        return empty(self._queue, self._discarded)

    def _compact(self) -> Work[None]:
        kept: deque[Sample] = deque()
        yield from each(self._queue, lambda some: kept.extend(s for s in some if s not in self._discarded))
        old = self._queue, self._discarded
        self._queue, self._discarded, self._compacting = kept, set(), False
        yield from empty(*old)

    def retract(self, sample: Sample) -> None:
        """It is looked for from the nearer end."""
        queue = self._queue
        if self._position(sample) > self._position(queue[len(queue) // 2]):
            del queue[-1 - indexOf(reversed(queue), sample)]
        else:
            queue.remove(sample)

    def pick(self, options: ConsumeOptions, flush: bool, nodes: Sequence[int | None]) -> list[list[Sample]]:
        size, pop = options.batch_size or 1, self._queue.popleft
        if (count := min(size, len(self))) < (1 if flush else size):
            return []
        if not self._discarded:
            return [[pop() for _ in range(count)]]
        picked: list[Sample] = []
        while len(picked) < count:
            sample = pop()
            if sample in self._discarded:
                self._discarded.remove(sample)
            else:
                picked.append(sample)
        return [picked]
