"""The rules of iteration, written once for the asynchronous and the blocking API.

Its methods are generators that yield what to wait for: a future, and for how many seconds at most. The caller does
the waiting in its own way, and closes the generator if it is interrupted.
"""

from __future__ import annotations

import contextlib
import logging
import time
import warnings
from collections.abc import Callable, Generator
from concurrent.futures import Future
from typing import Any, TypeVar

from streamq.client.batch.contents import Contents
from streamq.client.connection.waiting import ANSWER_PATIENCE_S, COMPLAIN_AFTER_S
from streamq.client.consume.state import ConsumerState, Lease
from streamq.devices import DeviceFailed, DeviceLate
from streamq.errors import CapacityError, LeaseExpired, StreamqError, Timeout, UsageError
from streamq.net.bulk import Unreachable
from streamq.protocol import messages as p
from streamq.protocol.consume_options import has_ranks

_log = logging.getLogger(__name__)

_NO_MORE_BATCHES = ("interrupted", "closed")
_PASSING = (Unreachable, DeviceLate)

T = TypeVar("T")
Steps = Generator[tuple[Future[Any], float | None], None, T]


class Cursor:
    def __init__(
        self,
        request: p.Consume,
        start: Callable[[ConsumerState | None], ConsumerState],
        manual: bool,
        timeout: float | None,
    ) -> None:
        self.manual = manual
        self.runs_ahead = False  # of the trainer, as a loader's worker does: taking a batch is then not using it
        self.in_loop = False  # a `for` loop takes a batch before its body can say whether it wants one
        self._request = request
        self._start = start
        self._timeout = timeout
        self._confirms = has_ranks(request.options) or request.options.max_staleness is not None
        self._state: ConsumerState | None = None
        self._closed = False
        self._asked = 0.0  # when the user first asked for the batch that is due
        self._cut_off: StreamqError | None = None
        self._busy: list[None] = [None]  # a lock that needs no thread to own it

    def open(self) -> Steps[ConsumerState]:
        if self._state is None:
            self._state = self._start(None)
        state = self._state
        if not state.opened.done():
            yield state.opened, self._timeout if state.resumed else None
        if not state.opened.done():
            raise Timeout(f"no batch came within {self._timeout:g} s: the engine has stopped, and is not back yet")
        if (error := state.opened.exception()) is not None and state.stage != "interrupted":
            state.close()
            yield state.closed, None
            raise error
        if error is None:
            state.adopt()
        return state

    def next(self) -> Steps[tuple[Contents, Lease] | None]:
        """The next batch, or None at the end."""
        if self._state is not None:
            self._state.check_process()
        if self._closed:
            self._check_ended()
            return None
        try:
            self._busy.pop()
        except IndexError:
            raise UsageError("another task is waiting on this iterator: give each task its own consume()") from None
        try:
            self._asked = self._asked or time.monotonic()
            state = self._state if self._state and self._state.is_open else (yield from self.open())
            while True:
                item = state.pop() or (yield from self._wait(state))
                if item is None and not self._closed:
                    state = yield from self._resume(state)
                elif isinstance(item, Lease) and isinstance(item.error, _PASSING) and item.began < self._asked:
                    state.discard(item)  # it failed before the user asked, and the cause may have gone since
                elif not (self._confirms and isinstance(item, Lease)) or (yield from self._confirm(state, item)):
                    break
            if item is not None and not isinstance(item, p.End):
                return self._hand_over(state, item)
            self._acknowledge(state, p.Want(False))
            if item is not None and item.failure is not None:
                raise item.failure.error()
            if not state.held:
                yield from self.close(acknowledge=True)
            self._check_ended()
            return None
        finally:
            self._busy.append(None)

    def close(self, acknowledge: bool, failed: bool = False) -> Steps[None]:
        self._closed = True
        if (state := self._state) is not None and not state.forked:
            held, sound = list(state.held.values()), state.card and not state.card.failure
            if acknowledge and self.in_loop and not self.manual and held and not held[0].seen:
                held[0].decline()  # a `break` at the top of the loop
                state.close(clean=True)
            else:
                if acknowledge:
                    sound = state.card
                    with contextlib.suppress(DeviceFailed):
                        self._acknowledge(state)
                state.close(clean=not (failed or state.held))
            yield state.closed, None
            if held and sound and state.card:  # closing may have taken the error that torch raises only once
                state.card.check()

    def abandon(self, why: StreamqError | None = None) -> None:
        """Nobody said whether the loop ended by `break` or by an error, so the batch in hand is given back."""
        self._cut_off = self._cut_off if self._closed else why
        self._closed = True
        if (state := self._state) is None or state.closing or state.forked:
            return
        unacknowledged = len(state.held) if state.failure is None else 0
        state.close(clean=not unacknowledged)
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

    def _resume(self, old: ConsumerState) -> Steps[ConsumerState]:
        """Go on with a restarted engine, which will deliver again whatever it had not seen acknowledged."""
        self._acknowledge(old)
        old.retire()
        self._state = self._start(old)
        return (yield from self.open())

    def _wait(self, state: ConsumerState) -> Steps[Lease | p.End | None]:
        slots = self._request.options.slots
        if self.manual and slots is not None and len(state.held) >= slots:
            raise CapacityError(f"all {slots} slots hold unacknowledged batches: ack() one, or register more buffers")
        revocations = state.revocations
        self._acknowledge(state, p.Want(True))
        item, began, patience = None, time.monotonic(), COMPLAIN_AFTER_S if self._timeout is None else self._timeout
        try:
            while True:
                arrival = state.next_arrival()
                if (item := state.pop()) is not None or state.stage in _NO_MORE_BATCHES:
                    return item
                if revocations != (revocations := state.revocations):  # the engine saw that batch end our wait
                    state.send(p.Want(True))
                if (left := began + patience - time.monotonic()) > 0:
                    yield arrival, left
                    if (item := state.pop()) is not None:  # the usual case, which needs no new future
                        return item
                    continue
                # The answer follows any plan that was sent before it, so a paused process sees no false timeout.
                why = state.call(p.WhyWaiting(0))
                yield why, ANSWER_PATIENCE_S
                if (item := state.pop()) is not None or state.stage in _NO_MORE_BATCHES:
                    return item
                reason = why.result() if why.done() else "the engine does not answer, or a batch is still landing"
                if self._timeout is not None:
                    raise Timeout(f"no batch came within {self._timeout:g} s. {reason}")
                _log.warning("no batch has come for %g s. %s", patience, reason)
                patience *= 2
        finally:
            if item is None:
                state.send(p.Want(False))

    def _confirm(self, state: ConsumerState, lease: Lease) -> Steps[bool]:
        """Ask whether a batch that has landed is still fresh and in step. If it is not, it goes back."""
        if lease.contents is None and lease.alarm is None:
            return True
        self._acknowledge(state)
        answer = state.call(p.Confirm(0, lease.id))
        try:
            yield answer, None
        except GeneratorExit:
            state.put_back(lease)
            state.send(p.Want(False))
            raise
        if answer.exception() is None and answer.result() and not state.closing:
            return True
        state.discard(lease)
        return False

    def _hand_over(self, state: ConsumerState, lease: Lease) -> tuple[Contents, Lease]:
        self._asked = 0.0
        if isinstance(lease.error, Unreachable):  # the network may have healed by the next try
            self._acknowledge(state, p.Want(False))
            lease.settle("retry")
            raise lease.error
        if lease.error is not None and lease.alarm is None:
            # It could not land. It stays untaken, so it costs no attempt, and another consumer can claim it.
            state.put_back(lease)
            self._acknowledge(state, p.Want(False))
            raise lease.error
        self._acknowledge(state, p.Take(lease.id, not self.runs_ahead))
        return state.take(lease), lease

    def _acknowledge(self, state: ConsumerState, *then: p.Message) -> None:
        """Acknowledge the batch in hand, if that is automatic, and send `then` in the same write."""
        if not self.manual and not state.closing and (held := list(state.held.values())):
            held[0].settle("ack", *then).add_done_callback(_warn_if_expired)
        elif then:
            state.send(*then)


def _warn_if_expired(confirmation: Future[Any]) -> None:
    if isinstance(error := confirmation.exception(), LeaseExpired):
        _log.warning("%s", error)
