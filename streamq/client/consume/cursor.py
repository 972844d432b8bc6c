"""The rules of iteration, written once for the asynchronous and the blocking API.

Its methods are generators that yield what to wait for: a future, and for how many seconds at most. The caller does
the waiting in its own way, and closes the generator if it is interrupted.
"""

from __future__ import annotations

import logging
import time
import warnings
from collections.abc import Callable, Generator
from concurrent.futures import Future
from typing import Any, TypeVar

from streamq.client.batch.contents import Contents
from streamq.client.connection.link import forked_error
from streamq.client.consume.prefetcher import Lease, Prefetcher, promise
from streamq.errors import CapacityError, LeaseExpired, StreamqError, Timeout, UsageError
from streamq.net.bulk import Unreachable
from streamq.protocol import messages as p
from streamq.protocol.consume_options import has_ranks

_log = logging.getLogger(__name__)
_ANSWER_PATIENCE_S = 2.0
_COMPLAIN_AFTER_S = 120.0

T = TypeVar("T")
Steps = Generator[tuple[Future[Any], float | None], None, T]


class Cursor:
    def __init__(
        self,
        request: p.Consume,
        start: Callable[[list[Lease] | None, Prefetcher | None], Prefetcher],
        manual: bool,
        timeout: float | None,
    ) -> None:
        self.manual = manual
        self._request = request
        self._start = start
        self._timeout = timeout
        self._confirms = has_ranks(request.options) or request.options.max_staleness is not None
        self._prefetcher: Prefetcher | None = None
        self._closed = False
        self._asked = 0.0  # when the user first asked for the batch that is due
        self._cut_off: StreamqError | None = None
        self._busy: list[None] = [None]  # a lock that needs no thread to own it

    def open(self) -> Steps[Prefetcher]:
        if self._prefetcher is None:
            self._prefetcher = self._start(None, None)
        prefetcher = self._prefetcher
        if not prefetcher.opened.done():
            yield prefetcher.opened, None if prefetcher.inherited is None else self._timeout
        if not prefetcher.opened.done():
            raise Timeout(f"no batch came within {self._timeout:g} s: the engine has stopped, and is not back yet")
        if (error := prefetcher.opened.exception()) is not None and not prefetcher.may_resume:
            prefetcher.close()
            yield prefetcher.closed, None
            raise error
        if error is None and prefetcher.inherited:
            prefetcher.adopt()
        return prefetcher

    def next(self) -> Steps[tuple[Contents, Lease] | None]:
        """The next batch, or None at the end."""
        if self._prefetcher is not None and self._prefetcher.forked:
            raise forked_error()
        if self._closed:
            self._check_ended()
            return None
        try:
            self._busy.pop()
        except IndexError:
            raise UsageError("another task is waiting on this iterator: give each task its own consume()") from None
        try:
            self._asked = self._asked or time.monotonic()
            prefetcher = yield from self.open()
            while True:
                item = self._pop(prefetcher) or (yield from self._wait(prefetcher))
                if item is None and not self._closed:
                    prefetcher = yield from self._resume(prefetcher)
                elif isinstance(item, Lease) and isinstance(item.error, Unreachable) and item.began < self._asked:
                    item.settle("retry")  # a prefetch: the network may have healed since
                elif not (self._confirms and isinstance(item, Lease)) or (yield from self._confirm(prefetcher, item)):
                    break
            if item is not None and not isinstance(item, p.End):
                return self._hand_over(prefetcher, item)
            self._acknowledge(prefetcher, p.Want(False))
            if item is not None and item.failure is not None:
                raise item.failure.error()
            if not prefetcher.held:
                yield from self.close(acknowledge=True)
            self._check_ended()
            return None
        finally:
            self._busy.append(None)

    def close(self, acknowledge: bool, failed: bool = False) -> Steps[None]:
        self._closed = True
        if (prefetcher := self._prefetcher) is not None and not prefetcher.forked:
            if acknowledge:
                self._acknowledge(prefetcher)
            prefetcher.close(clean=not (failed or prefetcher.held))
            yield prefetcher.closed, None

    def abandon(self, why: StreamqError | None = None) -> None:
        """Nobody said whether the loop ended by `break` or by an error, so the batch in hand is given back."""
        self._cut_off = self._cut_off if self._closed else why
        self._closed = True
        if (prefetcher := self._prefetcher) is None or prefetcher.closing or prefetcher.forked:
            return
        unacknowledged = len(prefetcher.held) if prefetcher.failure is None else 0
        prefetcher.close(clean=not unacknowledged)
        if unacknowledged:
            warnings.warn(
                f"a consumer of stream {self._request.stream!r} was abandoned, so its unacknowledged batch will be "
                "delivered again: call ack() before leaving the loop, or wrap consume() in a `with` block",
                RuntimeWarning,
                stacklevel=3,
            )

    def _check_ended(self) -> None:
        if self._cut_off is not None:  # not to be taken for the end of the stream
            raise self._cut_off

    def _resume(self, old: Prefetcher) -> Steps[Prefetcher]:
        """Go on with a restarted engine, which will deliver again whatever it had not seen acknowledged."""
        self._acknowledge(old)
        held, old.held = [*old.held.values(), *(old.inherited or ())], {}
        old.close()
        self._prefetcher = self._start(held, old)
        return (yield from self.open())

    def _wait(self, prefetcher: Prefetcher) -> Steps[Lease | p.End | None]:
        slots = self._request.options.slots
        if self.manual and slots is not None and len(prefetcher.held) >= slots:
            raise CapacityError(f"all {slots} slots hold unacknowledged batches: ack() one, or register more buffers")
        revocations = prefetcher.revocations
        self._acknowledge(prefetcher, p.Want(True))
        item, patience = None, _COMPLAIN_AFTER_S if self._timeout is None else self._timeout
        deadline = time.monotonic() + patience
        try:
            while True:
                prefetcher.arrival = arrival = promise()
                if (item := self._pop(prefetcher)) is not None or prefetcher.closing or prefetcher.may_resume:
                    return item
                if revocations != (revocations := prefetcher.revocations):  # a batch came, and was taken back
                    prefetcher.send(p.Want(True))
                if (left := deadline - time.monotonic()) > 0:
                    yield arrival, left
                    continue
                # The answer follows any plan that was sent before it, so a paused process sees no false timeout.
                why = prefetcher.call(p.WhyWaiting(0))
                yield why, _ANSWER_PATIENCE_S
                if (item := self._pop(prefetcher)) is not None or prefetcher.closing or prefetcher.may_resume:
                    return item
                reason = why.result() if why.done() else "the engine does not answer, or a batch is still landing"
                if self._timeout is not None:
                    raise Timeout(f"no batch came within {self._timeout:g} s. {reason}")
                _log.warning("no batch has come for %g s. %s", patience, reason)
                deadline, patience = deadline + patience, 2 * patience
        finally:
            if item is None:
                prefetcher.send(p.Want(False))

    def _confirm(self, prefetcher: Prefetcher, lease: Lease) -> Steps[bool]:
        """Ask whether a batch that has landed is still fresh and in step. If it is not, it goes back."""
        if lease.contents is None and lease.alarm is None:
            return True
        self._acknowledge(prefetcher)
        answer = prefetcher.call(p.Confirm(0, lease.id))
        try:
            yield answer, None
        except GeneratorExit:
            prefetcher.inbox.appendleft(lease)
            prefetcher.send(p.Want(False))
            raise
        if answer.exception() is None and answer.result() and not prefetcher.closing:
            return True
        if not prefetcher.closing:
            lease.settle("retry")
        return False

    def _pop(self, prefetcher: Prefetcher) -> Lease | p.End | None:
        if prefetcher.failure is not None and not prefetcher.closing and not prefetcher.may_resume:
            raise prefetcher.failure
        try:
            return prefetcher.inbox.popleft()
        except IndexError:
            return None

    def _hand_over(self, prefetcher: Prefetcher, lease: Lease) -> tuple[Contents, Lease]:
        self._asked = 0.0
        if isinstance(lease.error, Unreachable):  # the network may have healed by the next try
            self._acknowledge(prefetcher, p.Want(False))
            lease.settle("retry")
            raise lease.error
        if lease.error is not None and lease.alarm is None:
            # It could not land. It stays untaken, so it costs no attempt, and another consumer can claim it.
            prefetcher.inbox.appendleft(lease)
            self._acknowledge(prefetcher, p.Want(False))
            raise lease.error
        self._acknowledge(prefetcher, p.Take(lease.id, not prefetcher.runs_ahead))
        if lease.contents is None:
            assert lease.error is not None and lease.alarm is not None
            prefetcher.alarm = lease.alarm
            raise lease.error
        contents, lease.contents = lease.contents, None
        prefetcher.held[lease.id], lease.taken = lease, True
        if lease.step is not None:
            prefetcher.next_step = lease.step + 1
        return contents, lease

    def _acknowledge(self, prefetcher: Prefetcher, *then: p.Message) -> None:
        """Acknowledge the batch in hand, if that is automatic, and send `then` in the same write."""
        if not self.manual and not prefetcher.closing and (held := list(prefetcher.held.values())):
            held[0].settle("ack", *then).add_done_callback(_warn_if_expired)
        elif then:
            prefetcher.send(*then)


def _warn_if_expired(confirmation: Future[Any]) -> None:
    if isinstance(error := confirmation.exception(), LeaseExpired):
        _log.warning("%s", error)
