"""Walks over a stream's samples, a page at a time. They change nothing that a task or a writer can see.

A scan begins with references to the samples that are there, and passes over those that have gone by their turn. A
page's samples are lent until the reader has their plans, so its `Get`s find them whatever happens meanwhile.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice

from streamq.engine.catalog.samples.authors import Ticket
from streamq.engine.catalog.samples.recent import STALLED_S, Tap
from streamq.engine.catalog.samples.sample import Sample
from streamq.engine.catalog.tasks.task import StreamState, Task
from streamq.engine.slices import SLICE, Work, each, gather, slices
from streamq.errors import CapacityError, SampleNotFound, UsageError, name_some
from streamq.protocol.messages import Found, Page, Scan
from streamq.units.format import Kind

_PAGE_SAMPLES_MAX = 1024
_PASSED_MAX = 16384  # samples that have gone, in one turn
_SCANS_MAX = 256
_REFERENCES_PER_SAMPLE = 64  # that can be copied in the time that other work takes for one sample


@dataclass(eq=False, slots=True)
class _Walk:
    ahead: deque[Sample] = field(default_factory=deque)
    tap: Tap | None = None  # whose queue comes first
    page: dict[str, Sample] = field(default_factory=dict)
    page_id: int = 0


class Scans:
    def __init__(self, stream: StreamState, options_changed: Callable[[], None]) -> None:
        self._options_changed = options_changed
        self._awaited_since: float | None = None  # a recorder that has gone without a word
        self._stream = stream
        self._table = stream.table
        self._walks: dict[Ticket, _Walk] = {}

    def next_page(self, peer: int, request: Scan) -> Work[Page]:
        table, walk = self._table, self._walks.get((peer, request.scan))
        if walk is None and not request.begin:
            raise UsageError(f"stream {table.name!r} was restored, or its engine restarted, during this scan")
        if walk is None and len(self._walks) >= _SCANS_MAX:
            raise CapacityError(f"stream {table.name!r} has {_SCANS_MAX} scans under way, the limit: end some")
        if fresh := walk is None:
            walk = self._walks[peer, request.scan] = _Walk()
        if request.begin:
            yield from self._begin(walk, request, fresh)
        self._return_page(walk)
        nbytes = self._fill_page(walk, request)
        missed, queued = 0, len(walk.ahead)
        if (tap := walk.tap) is not None:
            if table.journalled:
                self._linger_for(max(table.recorders, len(table.recent.taps)))
            missed, queued, tap.missed, tap.asked_at = tap.missed, queued + len(tap.queue), 0, table.now
        fieldsets: dict[int, int] = {}
        found = [self._found(sample, fieldsets, request.standings) for sample in walk.page.values()]
        columns = [column for column in table.schema.columns.values() if column.kind != Kind.NONE]
        names = list(map(table.schema.names, fieldsets))
        consumed = any(task.consumers for task in self._stream.tasks.values())
        state = queued, len(table.samples), missed, fresh, table.closed, consumed
        return Page(found, names, columns, *state, nbytes, table.schema.loose)

    def lookup(self, peer: int, scan: int, keys: Sequence[str]) -> list[Sample]:
        """For a `Get`: among a scan's page, or else among the samples that are held or kept by `keep_last`."""
        table = self._table
        if scan:
            held, kept = self._walks.get((peer, scan), _Walk()).page, dict[str, Sample]()
        elif not (kept := table.recent.last):
            return table.lookup(keys)
        else:
            held = table.samples
        if absent := [key for key in keys if key not in held and key not in kept]:
            raise SampleNotFound(f"stream {table.name!r} has no key {name_some(absent)}", absent)
        return [held.get(key) or kept[key] for key in keys]

    def withdraw(self, peer: int, id: int) -> None:
        """End a scan, or only the loan of its page."""
        for ticket, walk in list(self._walks.items()):
            if ticket == (peer, id):
                self._end(ticket, clean=True)
            elif (ticket[0], walk.page_id) == (peer, id):
                self._return_page(walk)

    def leave(self, peer: int) -> None:
        for ticket in [ticket for ticket in self._walks if ticket[0] == peer]:
            self._end(ticket, clean=False)

    def tick(self) -> Work[None]:
        if self._table.awaits_recorder:
            if self._awaited_since is None:
                self._awaited_since = self._table.now
            if self._table.now - self._awaited_since >= STALLED_S:
                yield from self.stop_awaiting()

    def stop_awaiting(self) -> Work[None]:
        """Samples linger only for the recorders that are here."""
        table, taps = self._table, self._table.recent.taps
        for some in slices((yield from self._lingering())):
            if unwanted := [sample for sample in some if not (taps and sample in table.lent)]:
                table.retire(unwanted)
            yield len(some)
        self._linger_for(len(taps))

    def retire_lingering(self) -> Work[None]:
        """Their keys are needed. The recorders that are here still get them."""
        yield from each((yield from self._lingering()), self._table.retire)

    def _lingering(self) -> Work[Iterator[Sample]]:
        table = self._table
        return gather(table.samples.values() if table.recorders else (), lambda s: s.done == table.free_when)

    def _linger_for(self, recorders: int) -> None:
        if recorders != self._table.recorders:
            self._table.recorders = recorders
            self._options_changed()

    def _begin(self, walk: _Walk, request: Scan, fresh: bool) -> Work[None]:
        table, recent = self._table, self._table.recent
        if request.order == "leaving":
            if fresh:
                walk.ahead, walk.tap = deque(recent.last.values()), Tap(table.now)
                recent.taps.append(walk.tap)
                for sample in (yield from self._lingering()):
                    recent.record(sample, leaving=False)
                    yield 1
        elif walk.tap is not None:  # a recorder ends with what is held now. Its tap catches those that leave first
            walk.tap.until = table.seq
            yield from _extend(walk.ahead, table.samples.values())
        elif request.keys is not None:
            walk.ahead = deque(filter(None, (table.samples.get(key) or recent.last.get(key) for key in request.keys)))
        else:
            walk.ahead = deque(recent.last.values())
            yield from _extend(walk.ahead, table.samples.values())

    def _fill_page(self, walk: _Walk, request: Scan) -> int:
        table, page, tap, nbytes, passed = self._table, walk.page, walk.tap, 0, 0
        walk.page_id, most, newest = request.id, min(request.samples, _PAGE_SAMPLES_MAX), request.order == "newest"
        while len(page) < most and passed < _PASSED_MAX and not (request.nbytes and nbytes >= request.nbytes):
            tapped = tap is not None and bool(tap.queue) and not (walk.ahead and request.order == "leaving")
            if not (source := tap.queue if tap is not None and tapped else walk.ahead):
                break
            if (sample := source[-newest]).key in page:  # another life of the same key
                break
            source.pop() if newest else source.popleft()
            if not tapped:  # a tap has lent it already
                if self._is_passed_over(sample, tap):
                    passed += 1
                    continue
                table.lend(sample)
                if tap is not None and not sample.gone:
                    tap.early.add(sample)
            page[sample.key] = sample
            if request.nbytes:
                nbytes += sum(unit.put_bytes // unit.live for unit, _ in sample.rows())
        return nbytes

    def _is_passed_over(self, sample: Sample, tap: Tap | None) -> bool:
        if tap is not None and sample in tap.early:
            return True
        return sample.gone and self._table.recent.last.get(sample.key) is not sample

    def _found(self, sample: Sample, fieldsets: dict[int, int], standings: bool) -> Found:
        mask = self._table.readable(sample)
        tasks = {name: _standing(task, sample) for name, task in self._stream.tasks.items()} if standings else None
        fields = fieldsets.setdefault(mask, len(fieldsets))
        return Found(sample.key, fields, sample.tags, bool(sample.refused), sample.failure, tasks)

    def _return_page(self, walk: _Walk) -> None:
        self._unlend(walk.page.values())
        walk.page = {}

    def _end(self, ticket: Ticket, *, clean: bool) -> None:
        """Its tap goes first, so that what it has not read lingers on."""
        if (walk := self._walks.pop(ticket)).tap is not None:
            if clean and self._table.awaits_recorder:  # that wait goes on
                self._linger_for(self._table.recorders - 1)
            else:
                self._awaited_since = -math.inf if clean else None
            self._table.recent.taps.remove(walk.tap)
            self._unlend(walk.tap.queue)
        self._return_page(walk)

    def _unlend(self, samples: Iterable[Sample]) -> None:
        for sample in samples:
            self._table.unlend(sample)


def _extend(ahead: deque[Sample], samples: Iterable[Sample]) -> Work[None]:
    """The stream's other requests wait meanwhile, so the samples stay as they are."""
    rest = iter(samples)
    while some := list(islice(rest, _REFERENCES_PER_SAMPLE * SLICE)):
        ahead += some
        yield len(some) // _REFERENCES_PER_SAMPLE


def _standing(task: Task, sample: Sample) -> str:
    ledger, backlog = task.ledger, task.backlog
    if sample.done & ledger.bit or sample.gone:
        return "dropped" if sample.refused & ledger.bit else "done"
    if sample.leased & ledger.bit:
        return "leased"
    if lacked := [name for name in ledger.fields if not sample.mask & backlog.table.schema.bits.get(name, 0)]:
        return f"lacks {name_some(lacked)}"
    if backlog.need is None:
        return "waits for a consumer"
    return "waits for its group" if backlog.awaits(sample) else "ready"
