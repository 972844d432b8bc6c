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

from streamq.client.connection.link import forked_error
from streamq.client.consume.prefetcher import Lander, Lease, promise
from streamq.client.read.land import Contents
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
        start: Callable[[list[Lease] | None, Lander | None], Lander],
        manual: bool,
        timeout: float | None,
    ) -> None:
        self.manual = manual
        self._request = request
        self._start = start
        self._timeout = timeout
        self._confirms = has_ranks(request.options) or request.options.max_staleness is not None
        self._lander: Lander | None = None
        self._closed = False
        self._asked = 0.0  # when the user first asked for the batch that is due
        self._cut_off: StreamqError | None = None
        self._busy: list[None] = [None]  # a lock that needs no thread to own it

    def open(self) -> Steps[Lander]:
        if self._lander is None:
            self._lander = self._start(None, None)
        lander = self._lander
        if not lander.opened.done():
            yield lander.opened, None if lander.inherited is None else self._timeout
        if not lander.opened.done():
            raise Timeout(f"no batch came within {self._timeout:g} s: the engine has stopped, and is not back yet")
        if (error := lander.opened.exception()) is not None and not lander.may_resume:
            lander.close()
            yield lander.closed, None
            raise error
        if error is None and lander.inherited:
            lander.adopt()
        return lander

    def next(self) -> Steps[tuple[Contents, Lease] | None]:
        """The next batch, or None at the end."""
        if self._lander is not None and self._lander.forked:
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
            lander = yield from self.open()
            while True:
                item = self._pop(lander) or (yield from self._wait(lander))
                if item is None and not self._closed:
                    lander = yield from self._resume(lander)
                elif isinstance(item, Lease) and isinstance(item.error, Unreachable) and item.began < self._asked:
                    item.settle("retry")  # a prefetch: the network may have healed since
                elif not (self._confirms and isinstance(item, Lease)) or (yield from self._confirm(lander, item)):
                    break
            if item is not None and not isinstance(item, p.End):
                return self._hand_over(lander, item)
            self._acknowledge(lander, p.Want(False))
            if item is not None and item.failure is not None:
                raise item.failure.error()
            if not lander.held:
                yield from self.close(acknowledge=True)
            self._check_ended()
            return None
        finally:
            self._busy.append(None)

    def close(self, acknowledge: bool, failed: bool = False) -> Steps[None]:
        self._closed = True
        if (lander := self._lander) is not None and not lander.forked:
            if acknowledge:
                self._acknowledge(lander)
            lander.close(clean=not (failed or lander.held))
            yield lander.closed, None

    def abandon(self, why: StreamqError | None = None) -> None:
        """Nobody said whether the loop ended by `break` or by an error, so the batch in hand is given back."""
        self._cut_off = self._cut_off if self._closed else why
        self._closed = True
        if (lander := self._lander) is None or lander.closing or lander.forked:
            return
        unacknowledged = len(lander.held) if lander.failure is None else 0
        lander.close(clean=not unacknowledged)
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

    def _resume(self, old: Lander) -> Steps[Lander]:
        """Go on with a restarted engine, which will deliver again whatever it had not seen acknowledged."""
        self._acknowledge(old)
        held, old.held = [*old.held.values(), *(old.inherited or ())], {}
        old.close()
        self._lander = self._start(held, old)
        return (yield from self.open())

    def _wait(self, lander: Lander) -> Steps[Lease | p.End | None]:
        slots = self._request.options.slots
        if self.manual and slots is not None and len(lander.held) >= slots:
            raise CapacityError(f"all {slots} slots hold unacknowledged batches: ack() one, or register more buffers")
        revocations = lander.revocations
        self._acknowledge(lander, p.Want(True))
        item, patience = None, _COMPLAIN_AFTER_S if self._timeout is None else self._timeout
        deadline = time.monotonic() + patience
        try:
            while True:
                lander.arrival = arrival = promise()
                if (item := self._pop(lander)) is not None or lander.closing or lander.may_resume:
                    return item
                if revocations != (revocations := lander.revocations):  # a batch came, and was taken back
                    lander.send(p.Want(True))
                if (left := deadline - time.monotonic()) > 0:
                    yield arrival, left
                    continue
                # The answer follows any plan that was sent before it, so a paused process sees no false timeout.
                why = lander.call(p.WhyWaiting(0))
                yield why, _ANSWER_PATIENCE_S
                if (item := self._pop(lander)) is not None or lander.closing or lander.may_resume:
                    return item
                reason = why.result() if why.done() else "the engine does not answer, or a batch is still landing"
                if self._timeout is not None:
                    raise Timeout(f"no batch came within {self._timeout:g} s. {reason}")
                _log.warning("no batch has come for %g s. %s", patience, reason)
                deadline, patience = deadline + patience, 2 * patience
        finally:
            if item is None:
                lander.send(p.Want(False))

    def _confirm(self, lander: Lander, lease: Lease) -> Steps[bool]:
        """Ask whether a batch that has landed is still fresh and in step. If it is not, it goes back."""
        if lease.contents is None and lease.alarm is None:
            return True
        self._acknowledge(lander)
        answer = lander.call(p.Confirm(0, lease.id))
        try:
            yield answer, None
        except GeneratorExit:
            lander.inbox.appendleft(lease)
            lander.send(p.Want(False))
            raise
        if answer.exception() is None and answer.result() and not lander.closing:
            return True
        if not lander.closing:
            lease.settle("retry")
        return False

    def _pop(self, lander: Lander) -> Lease | p.End | None:
        if lander.failure is not None and not lander.closing and not lander.may_resume:
            raise lander.failure
        try:
            return lander.inbox.popleft()
        except IndexError:
            return None

    def _hand_over(self, lander: Lander, lease: Lease) -> tuple[Contents, Lease]:
        self._asked = 0.0
        if isinstance(lease.error, Unreachable):  # the network may have healed by the next try
            self._acknowledge(lander, p.Want(False))
            lease.settle("retry")
            raise lease.error
        if lease.error is not None and lease.alarm is None:
            # It could not land. It stays untaken, so it costs no attempt, and another consumer can claim it.
            lander.inbox.appendleft(lease)
            self._acknowledge(lander, p.Want(False))
            raise lease.error
        self._acknowledge(lander, p.Take(lease.id, not lander.runs_ahead))
        if lease.contents is None:
            assert lease.error is not None and lease.alarm is not None
            lander.alarm = lease.alarm
            raise lease.error
        contents, lease.contents = lease.contents, None
        lander.held[lease.id], lease.taken = lease, True
        if lease.step is not None:
            lander.next_step = lease.step + 1
        return contents, lease

    def _acknowledge(self, lander: Lander, *then: p.Message) -> None:
        """Acknowledge the batch in hand, if that is automatic, and send `then` in the same write."""
        if not self.manual and not lander.closing and (held := list(lander.held.values())):
            held[0].settle("ack", *then).add_done_callback(_warn_if_expired)
        elif then:
            lander.send(*then)


def _warn_if_expired(confirmation: Future[Any]) -> None:
    if isinstance(error := confirmation.exception(), LeaseExpired):
        _log.warning("%s", error)
