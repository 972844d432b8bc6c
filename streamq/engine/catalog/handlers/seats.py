"""Which peer consumes for which task, and the requests that it makes as a consumer."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from streamq.engine.catalog import inputs
from streamq.engine.catalog.batching.selector import SelectorLoader
from streamq.engine.catalog.handlers.samples import Stored
from streamq.engine.catalog.stream import Stream
from streamq.engine.catalog.tasks.leases import Consumer
from streamq.engine.catalog.tasks.task import Task
from streamq.engine.slices import Work
from streamq.errors import EngineUnavailable, ProtocolError, stream_deleted
from streamq.protocol import messages as p
from streamq.protocol.consume_options import checked


class Seat(NamedTuple):
    stream: Stream
    task: Task
    consumer: Consumer


class Seats:
    def __init__(
        self,
        catalog_id: str,
        streams: Mapping[str, Stream],
        find: Callable[[str, str], Stream],
        load_selector: SelectorLoader,
    ) -> None:
        self._catalog_id = catalog_id
        self._streams = streams
        self._stream = find
        self._load_selector = load_selector
        self._seats: dict[int, Seat] = {}  # by peer
        self._unseated: dict[int, str] = {}  # consumers whose stream was deleted, with its name
        self.joining: dict[int, str] = {}  # consumers that are not yet seated, with their streams

    def __contains__(self, peer: int) -> bool:
        return peer in self._seats or peer in self._unseated or peer in self.joining

    def explain(self, peer: int) -> str:
        """Why a consumer has no batch."""
        if peer in self.joining:
            return f"the backlog of stream {self.joining[peer]!r} is being looked through"
        _, task, consumer = self._seat(peer)
        return task.explain(consumer)

    def stream_of(self, peer: int) -> str | None:
        return self.joining.get(peer) if (seat := self._seats.get(peer)) is None else seat.stream.name

    def validate(self) -> None:
        tasks = (task for stream in self._streams.values() for task in stream.tasks.values())
        seated = {(seat.task, seat.consumer) for seat in self._seats.values()}
        if seated != {(task, consumer) for task in tasks for consumer in task.consumers}:
            raise AssertionError("the peers' seats are not the tasks' consumers")

    def tasks(self) -> Iterable[Task]:
        return dict.fromkeys(seat.task for seat in self._seats.values())

    def _seat(self, peer: int) -> Seat:
        if peer not in self._seats:
            if peer in self._unseated:
                raise stream_deleted(self._unseated[peer])
            raise ProtocolError("this connection has no consumer")
        return self._seats[peer]

    def consume(self, peer: int, request: p.Consume) -> Work[str | None]:
        self.joining.pop(peer, None)
        if peer in self or len(set(request.options.fields)) < len(request.options.fields):
            raise ProtocolError("a consumer needs a connection of its own, and distinct fields")
        self.joining[peer] = request.stream
        return self._join(peer, request)

    def _join(self, peer: int, request: p.Consume) -> Work[str | None]:
        try:
            return (yield from self._take_seat(peer, request))
        finally:
            del self.joining[peer]

    def _take_seat(self, peer: int, request: p.Consume) -> Work[str | None]:
        known, resumed = self._streams.get(request.stream), request.resumed
        is_gone = known is None or known.id != request.stream_id
        restarted = (
            resumed.catalog != self._catalog_id
            if resumed
            else is_gone and request.catalog not in ("", self._catalog_id)
        )
        if restarted and not (known and known.durable):
            raise EngineUnavailable(f"the engine restarted, and stream {request.stream!r} was not durable")
        stream, options = self._stream(request.stream, request.stream_id), checked(request.options)
        if options.task not in stream.tasks:  # try it on a task of no stream first, so that a refusal declares none
            yield from stream.trial(options.task).join(peer, options, load_selector=self._load_selector)
        task = stream.task(options.task)
        consumer = yield from task.join(peer, options, resumed, request.node, load_selector=self._load_selector)
        self._seats[peer] = Seat(stream, task, consumer)
        if stream.table.closed and not task.ledger.held and resumed is None:
            return (
                f"{task.label} has nothing to consume: the stream {stream.table.ending}, and was before this consumer "
                "began. If this is a new job, call delete_stream() first, or use another name"
            )
        return None

    def want(self, peer: int, request: p.Want) -> None:
        _, task, consumer = self._seat(peer)
        task.want(consumer, request.waiting)

    def confirm(self, peer: int, request: p.Confirm) -> Stored:
        stream, task, consumer = self._seat(peer)
        return Stored(stream, task.confirm(consumer, request.lease))

    def take(self, peer: int, request: p.Take) -> None:
        _, task, consumer = self._seat(peer)
        task.take(consumer, request.lease, request.used)

    def use(self, peer: int, request: p.Use) -> None:
        if (lease := self._seat(peer).consumer.leases.get(request.lease)) is not None and not lease.untaken:
            lease.used = request.used

    def reject(self, peer: int, request: p.Reject) -> Stored:
        stream, task, consumer = self._seat(peer)
        task.reject(consumer, request.lease, request.keys)
        return Stored(stream)

    def settle(self, peer: int, request: p.Settle) -> Stored:
        stream, task, consumer = self._seat(peer)
        task.settle(consumer, request.lease, request.outcome)
        return Stored(stream)

    def spoil(self, peer: int, request: inputs.Spoil) -> Work[None]:
        if (seat := self._seats.get(peer)) is not None and request.lease in seat.consumer.leases:
            yield from seat.task.spoil(seat.consumer, request.lease, request.keys, request.is_gone)

    def leave(self, peer: int, clean: bool) -> Stored | None:
        self._unseated.pop(peer, None)
        if (seat := self._seats.pop(peer, None)) is None:
            return None
        seat.task.leave(seat.consumer, clean)
        return Stored(seat.stream)

    def unseat(self, stream: Stream) -> list[int]:
        """The stream is being deleted. Returns the peers that consumed it."""
        peers = [consumer.peer for task in stream.tasks.values() for consumer in task.consumers]
        for peer in peers:
            del self._seats[peer]
            self._unseated[peer] = stream.name
        return peers


HANDLERS: dict[type, Callable[[Seats, int, Any], object]] = {
    p.Consume: Seats.consume,
    p.Want: Seats.want,
    p.Confirm: Seats.confirm,
    p.Take: Seats.take,
    p.Use: Seats.use,
    p.Reject: Seats.reject,
    p.Settle: Seats.settle,
    inputs.Spoil: Seats.spoil,
}
