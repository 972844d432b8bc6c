"""A consumer's own connection and thread. Batches land here while the user's thread is busy, or its loop is blocked."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from streamq.client.batch.contents import Contents
from streamq.client.connection.link import TICK_S, Disconnected, Endpoint, Hold, Link, Silent, reconnect
from streamq.client.connection.waiting import ANSWER_PATIENCE_S, PREFETCHER
from streamq.client.consume.state import ConsumerState, Lease
from streamq.client.read.land import HbmOutOfReach
from streamq.client.read.recovery import Recovery
from streamq.client.read.slots import Claim, Slot
from streamq.errors import DeviceError, EngineUnavailable, StreamqError
from streamq.paths.steps import Sleeper, Steps, Waits, pause
from streamq.protocol import messages as p
from streamq.threads import spawn

Land = Callable[[Hold, p.Plan, Slot | None], Steps[Contents]]


class _Landing:
    lease: Lease  # from its first step on
    steps: Steps[Contents] | None = None
    over = False

    def __init__(self, hold: Hold, plan: p.Plan) -> None:
        self.hold, self.plan = hold, plan


class Prefetcher:
    def __init__(self, state: ConsumerState, land: Land) -> None:
        self._state = state
        self._land = land
        self._recovery = Recovery()
        self._queue: deque[_Landing | p.Notice] = deque()

    def start(self, beside: Link, request: p.Consume, claim: Claim | None) -> None:
        """`beside` is the client's own link."""
        arguments = (beside.endpoint, beside.welcome.may_restart, request, claim and claim.predecessor)
        spawn(PREFETCHER, self._run, *arguments)

    def _run(self, endpoint: Endpoint, may_restart: bool, request: p.Consume, predecessor: Future[None] | None) -> None:
        state = self._state
        try:
            if predecessor is not None:
                predecessor.result()
            link = self._connect(endpoint, may_restart)
            with contextlib.closing(link):
                state.connected(link, request)
                self._serve(link)
        except Exception as error:  # noqa: BLE001 - it is raised in the user's thread
            # Its user may be in a long step, so a cluster that has paused gets another wait when they next ask.
            paused = isinstance(error, Silent) and state.opened.done() and link.welcome.network is not None
            state.end(error, may_resume=paused or (isinstance(error, Disconnected) and link.welcome.may_restart))
        else:
            state.end(EngineUnavailable("this consumer is closed"), may_resume=False)

    def _connect(self, endpoint: Endpoint, may_restart: bool) -> Link:
        if not self._state.resumed:
            try:
                return Link(endpoint)
            except EngineUnavailable as error:  # one that is merely silent has had its time
                if not (may_restart and isinstance(error.__cause__, ConnectionError | FileNotFoundError)):
                    raise
        return reconnect(endpoint, lambda: self._state.closing)

    def _serve(self, link: Link) -> None:
        state, patience_s = self._state, ANSWER_PATIENCE_S
        with contextlib.closing(Sleeper(link.socket)) as sleeper:
            try:
                while patience_s > 0 and ((waits := self._advance()) or not state.parted):
                    if sleeper.sleep(waits, TICK_S) if waits else link.poll():
                        self._queue.extend([self._begin(link, notice) for notice in link.receive()])
                    elif state.closing:
                        patience_s -= TICK_S
            except Disconnected:  # what the engine said before it went still counts
                while waits := self._advance():
                    pause(waits, TICK_S)
                raise
            finally:
                self._cancel()
                link.send(p.Bye(0))  # views may keep the link open, but not its leases

    def _begin(self, link: Link, notice: p.Notice) -> _Landing | p.Notice:
        return _Landing(Hold(link, p.Release(notice.id)), notice) if isinstance(notice, p.Plan) else notice

    def _advance(self) -> Waits:
        """Batches land side by side, but the user hears of them and of all else in the engine's order."""
        waits: list[Future[Any] | float] = []
        for item in list(self._queue):
            if self._state.closing and (waits or isinstance(item, _Landing)):
                self._cancel()
                return self._advance()
            if isinstance(item, _Landing) and not item.over:
                waits += self._step(item)
            if not waits:
                self._handle(self._queue.popleft())
        if waits:
            self._state.count_as_open()
        return waits

    def _step(self, landing: _Landing) -> Waits:
        if landing.steps is None:
            landing.lease = lease = self._state.lease_for(landing.plan)
            landing.steps = self._land(landing.hold, landing.plan, lease.slot)
        try:
            return next(landing.steps)
        except StopIteration as end:
            landing.lease.contents = end.value
        except (StreamqError, MemoryError, OSError, RuntimeError) as error:
            landing.hold.end()
            landing.lease.error = error
        landing.over = True
        return ()

    def _cancel(self) -> None:
        for landing in [item for item in self._queue if isinstance(item, _Landing)]:
            self._queue.remove(landing)
            with contextlib.suppress(DeviceError):  # the card remembers it
                if landing.steps is not None:
                    landing.steps.close()
            landing.hold.end()

    def _handle(self, notice: _Landing | p.Notice) -> None:
        state = self._state
        if isinstance(notice, _Landing):
            if (contents := notice.lease.contents) is not None:
                self._recovery.landed(contents)
                state.arrive(notice.lease)
            elif notice.lease.error is not None:
                self._recover(notice.lease, notice.lease.error)
        elif isinstance(notice, p.Reply | p.Failure):
            state.answered(notice)
        elif isinstance(notice, p.Lost | p.Undeliverable):
            lease = Lease(state, notice.lease)
            lease.alarm = notice.alarm if isinstance(notice, p.Lost) else None
            self._recover(lease, notice.failure.error())
        elif isinstance(notice, p.End):
            state.arrive(notice)
        elif isinstance(notice, p.Revoke):
            state.revoke(notice.lease)

    def _recover(self, lease: Lease, error: Exception) -> None:
        """Give the lease back, so that the engine plans its samples again, or pass the error to the user."""
        state, lease.error = self._state, error

        def decide(answer: object) -> None:
            if self._recovery.should_retry(error, answer):
                state.discard(lease)
            else:
                state.arrive(lease)

        def answered(answer: Future[Any]) -> None:
            if answer.exception() is None:
                decide(answer.result())
            elif state.stage == "running":
                state.arrive(lease)

        if isinstance(error, HbmOutOfReach):
            state.send(p.HostOnly())
        if (question := self._recovery.question(error)) is None:
            decide(None)
        else:
            state.call(question).add_done_callback(answered)
