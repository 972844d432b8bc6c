"""Requests that are answered when a stream changes, so that no client polls."""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain
from typing import cast

from streamq.engine.catalog import pacing
from streamq.engine.catalog.abandoned import pause_s
from streamq.engine.catalog.effects import Deliver, Notify, Read
from streamq.engine.catalog.samples import indexed
from streamq.engine.catalog.samples.authors import Ticket
from streamq.engine.catalog.samples.changelog import SendPart
from streamq.engine.catalog.samples.plan import plan_chunks
from streamq.engine.catalog.samples.sample import Chunks, Sample
from streamq.engine.catalog.samples.table import Table
from streamq.engine.catalog.tasks.task import StreamState, require
from streamq.engine.slices import Work
from streamq.engine.stopwatch import Stopwatch
from streamq.errors import ProducerFailed, SampleNotFound, StreamClosed, StreamqError, Timeout
from streamq.protocol import messages as p


@dataclass(eq=False, slots=True)
class _Wait:
    peer: int
    request: p.Watch
    deadline: float | None


def parts_to(table: Table, peer: int, id: int) -> SendPart:
    return lambda tags, removed: table.effects.append(Notify(peer, p.Part(id, tags, removed)))


class Waits:
    def __init__(self, stream: StreamState) -> None:
        self._stream = stream
        self._all: dict[Ticket, _Wait] = {}
        self._by_key: dict[str, dict[_Wait, None]] = {}
        self._feeds: dict[_Wait, None] = {}
        self._paced: deque[_Wait] = deque()
        self._silence = pacing.Silence()
        self._thorough_at = 0.0  # when the backlog is next looked through
        self.stopwatch = Stopwatch("pace")  # runs while any producer is held back
        self._followed: dict[Ticket, Sample] = {}
        self._begun: dict[Ticket, Chunks] = {}  # what each follower has had a part of
        self._seen: object = None  # whether and how the stream had ended, at the last wake

    def __bool__(self) -> bool:
        return bool(self._all)

    def add(self, peer: int, request: p.Watch) -> None:
        table = self._stream.table
        wait = _Wait(peer, request, None if request.timeout is None else table.now + request.timeout)
        self._all[peer, request.id] = wait
        if isinstance(request, p.Follow):
            self._by_key.setdefault(request.key, {})[wait] = None
            table.followed[request.key] = None
        elif isinstance(request, p.Pace):
            self._paced.append(wait)
            self.stopwatch.mark(None, "pace", table.now)
            self._pace(thorough=False)
            return
        else:
            self._feeds[wait] = None
        self._try(wait)

    def withdraw(self, peer: int, id: int) -> None:
        """End a wait or a following."""
        if (wait := self._all.get((peer, id))) is not None:
            self._answer(wait, p.Reply(id))
        self._begun.pop((peer, id), None)
        if (sample := self._followed.pop((peer, id), None)) is not None:
            self._stream.table.unlend(sample)

    def leave(self, peer: int) -> None:
        for ticket in [ticket for held in (self._all, self._followed) for ticket in held]:
            if ticket[0] == peer:
                self.withdraw(*ticket)

    def fail(self, error: StreamqError) -> None:
        for wait in list(self._all.values()):
            self._answer(wait, p.Failure.of(wait.request.id, error))

    def move_to(self, stream: StreamState) -> None:
        """A restore has replaced the stream."""
        self._stream, self._seen = stream, None
        self._followed.clear()
        stream.table.followed.update(dict.fromkeys(self._by_key))

    def wake(self) -> None:
        table = self._stream.table
        state = table.closed, table.failure
        keys = list(table.stirred if state == self._seen else self._by_key)
        self._seen = state
        table.stirred.clear()
        for wait in [*(wait for key in keys for wait in self._by_key.get(key, ())), *self._feeds]:
            self._try(wait)
        self._pace(thorough=False)

    def tick(self) -> None:
        now = self._stream.table.now
        self._silence.tick(self._stream, bool(self._paced))
        if now >= self._thorough_at:
            self._pace(thorough=True)
            self._thorough_at = now + pause_s(self._stream)
        why_paced = cache(partial(pacing.explain, self._stream))  # thousands of producers may time out together
        for wait in [wait for wait in self._all.values() if wait.deadline is not None and wait.deadline <= now]:
            self._answer(wait, p.Failure.of(wait.request.id, Timeout(self._explain(wait.request, why_paced))))

    def validate(self) -> None:
        filed = Counter(chain(self._feeds, self._paced, *self._by_key.values()))
        invariants = {
            "each wait is filed once": filed == Counter(self._all.values()),
            "the permits add up": self._stream.table.authors.adds_up(),
            "the table knows the followed keys": self._by_key.keys() == self._stream.table.followed.keys(),
        }
        require(f"stream {self._stream.table.name!r}", invariants)

    def _try(self, wait: _Wait) -> bool:
        request, table = wait.request, self._stream.table
        answer: object = None
        try:
            if isinstance(request, p.Follow):
                answer = self._follow(wait.peer, request)
            elif isinstance(request, p.Pace):
                self._check_open("it takes no new samples")
                table.authors.grant(wait.peer, request.id, request.samples, table.version)
                answer = table.version
            elif isinstance(request, p.Claim):
                answer = indexed.claim(table, request)
            elif isinstance(request, p.ListTags):
                if not request.wait or request.since != table.tag_log.cursor:
                    self._unfile(wait)
                    table.later(self._list_tags(wait.peer, request))
                    return True
                elif table.failure is not None or not table.samples:
                    self._check_open("there are no more changes to wait for")
            elif isinstance(request, p.ListDrops):
                if not request.wait or request.since != table.drops.count:
                    answer = table.drops.since(request.since)
                else:
                    self._check_open("no drop can be refilled: list_drops() still lists them")
        except StreamqError as error:
            self._answer(wait, p.Failure.of(request.id, error))
            return True
        if answer is not None:
            self._answer(wait, answer if isinstance(answer, Read) else p.Reply(request.id, answer))
        return answer is not None

    def _list_tags(self, peer: int, request: p.ListTags) -> Work[None]:
        table = self._stream.table
        listing = yield from table.tag_log.since(request.since, table.samples, parts_to(table, peer, request.id))
        table.effects.append(Notify(peer, p.Reply(request.id, listing)))

    def _answer(self, wait: _Wait, answer: p.Message | Read) -> None:
        self._unfile(wait)
        effect = Deliver(wait.peer, answer) if isinstance(answer, Read) else Notify(wait.peer, answer)
        self._stream.table.effects.append(effect)

    def _unfile(self, wait: _Wait) -> None:
        request, table = wait.request, self._stream.table
        del self._all[wait.peer, request.id]
        if isinstance(request, p.Follow):
            del self._by_key[request.key][wait]
            if not self._by_key[request.key]:
                del self._by_key[request.key], table.followed[request.key]
        elif isinstance(request, p.Pace):
            self._paced.remove(wait)
            self.stopwatch.mark(None, "pace" if self._paced else None, table.now)
        else:
            del self._feeds[wait]

    def _check_open(self, consequence: str) -> None:
        if (table := self._stream.table).closed:
            raise StreamClosed(f"stream {table.name!r} {table.ending}, so {consequence}")

    def _pace(self, *, thorough: bool) -> None:
        """Answer producers in the order that they came."""
        table = self._stream.table
        allowances = pacing.allowances(self._stream, thorough=thorough) if self._paced else []
        while self._paced:
            samples = cast(p.Pace, self._paced[0].request).samples
            if not (table.closed or (allowances and all(allowance.allows(samples) for allowance in allowances))):
                return
            self._try(self._paced[0])
            for allowance in allowances:
                allowance.spend(samples)

    def _follow(self, peer: int, request: p.Follow) -> Read | bool | None:
        """The chunks from an offset on, or False at the end. A follower can read on after the sample is freed."""
        table, key, name = self._stream.table, request.key, request.field
        where = f"{key!r} of stream {table.name!r}"
        sample = self._followed.get((peer, request.follower))
        if sample is None and (sample := table.samples.get(key)) is not None:
            self._followed[peer, request.follower] = sample
            table.lend(sample)
        if sample is not None:
            chunks = (sample.chunked or {}).get(name)
            is_written = sample.mask & table.schema.bits.get(name, 0)
            if self._begun.get((peer, request.follower), chunks) is not chunks and (chunks or not is_written):
                raise ProducerFailed(f"field {name!r} of {where} was deleted or started again: follow it from 0", [key])
            if chunks is not None and request.offset < chunks.length:
                self._begun[peer, request.follower] = chunks
                sample.note_reader(peer, [name])
                first = bisect_right(chunks.bounds, request.offset) - 1
                return plan_chunks(request.id, sample, name, first, table.schema)
            if is_written:
                return False if chunks else plan_chunks(request.id, sample, name, 0, table.schema)
            if sample.failure is not None:
                raise ProducerFailed(f"{where} was marked failed: {sample.failure}", [key])
        if table.failure is not None:
            raise ProducerFailed(f"stream {table.name!r} failed: {table.failure}", [key])
        if sample.gone if sample is not None else table.closed or table.freed.among([key]):
            raise SampleNotFound(f"{where} was freed, deleted or never put, so field {name!r} will not grow", [key])
        return None

    def _explain(self, request: p.Watch, why_paced: Callable[[int], str]) -> str:
        stream = self._stream
        within = f"within {request.timeout:g} s"
        if isinstance(request, p.Follow):
            absent = "" if request.key in stream.table.samples else ": the key has not been put"
            return f"field {request.field!r} of {request.key!r} did not grow past {request.offset} {within}{absent}"
        if isinstance(request, p.Pace):
            why = why_paced(request.samples)
            return f"stream {stream.table.name!r} had no room for {request.samples} more samples {within}: {why}"
        if isinstance(request, p.Claim):
            return f"task {request.task!r} found no batch of {request.size} with the fields {request.fields} {within}"
        what = "no key or tag changed" if isinstance(request, p.ListTags) else "nothing was dropped"
        return f"{what} in stream {stream.table.name!r} {within}"
