"""A consumer's own connection and thread. Batches land here while the user's thread is busy, or its loop is blocked."""

from __future__ import annotations

import contextlib
import logging
import threading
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
from streamq.errors import EngineUnavailable, StreamqError
from streamq.protocol import messages as p

Land = Callable[[Hold, p.Plan, Slot | None], Contents]

_log = logging.getLogger(__name__)


class Prefetcher:
    def __init__(self, state: ConsumerState, land: Land) -> None:
        self._state = state
        self._land = land
        self._recovery = Recovery()

    def start(self, endpoint: Endpoint, request: p.Consume, claim: Claim | None) -> None:
        arguments = (endpoint, request, claim and claim.predecessor)
        threading.Thread(target=self._run, args=arguments, name=PREFETCHER, daemon=True).start()

    def _run(self, endpoint: Endpoint, request: p.Consume, predecessor: Future[None] | None) -> None:
        state = self._state
        try:
            if predecessor is not None:
                predecessor.result()
            link = reconnect(endpoint, lambda: state.closing) if state.resumed else Link(endpoint)
            with contextlib.closing(link):
                state.connected(link, request)
                self._serve(link)
        except Exception as error:  # noqa: BLE001 - it is raised in the user's thread
            # Its user may be in a long step, so a cluster that has paused gets another wait when they next ask.
            paused = isinstance(error, Silent) and state.opened.done() and link.welcome.network is not None
            state.end(error, may_resume=paused or (isinstance(error, Disconnected) and link.welcome.may_restart))
        else:
            state.end(EngineUnavailable("this consumer is closed"), may_resume=False)

    def _serve(self, link: Link) -> None:
        patience_s = ANSWER_PATIENCE_S
        try:
            while patience_s > 0 and not self._state.parted:
                if link.poll():
                    for notice in link.receive():
                        self._handle(link, notice)
                elif self._state.closing:
                    patience_s -= TICK_S
        finally:
            link.send(p.Bye(0))  # views may keep the link open, but not its leases

    def _handle(self, link: Link, notice: p.Notice) -> None:
        state = self._state
        if isinstance(notice, p.Plan):
            self._prefetch(Hold(link, p.Release(notice.id)), notice)
        elif isinstance(notice, p.Reply | p.Failure):
            if isinstance(notice, p.Reply) and isinstance(notice.value, str) and not state.opened.done():
                _log.warning("%s", notice.value)  # what the engine has to say about this consumer
            state.answered(notice)
        elif isinstance(notice, p.Lost | p.Undeliverable):
            lease = Lease(state, notice.lease)
            lease.alarm = notice.alarm if isinstance(notice, p.Lost) else None
            self._recover(lease, notice.failure.error())
        elif isinstance(notice, p.End):
            state.arrive(notice)
        elif isinstance(notice, p.Revoke):
            state.revoke(notice.lease)

    def _prefetch(self, hold: Hold, plan: p.Plan) -> None:
        if self._state.closing:
            hold.end()
            return
        lease = self._state.lease_for(plan)
        try:
            lease.contents = self._recovery.landed(self._land(hold, plan, lease.slot))
        except (StreamqError, MemoryError, OSError, RuntimeError) as error:
            hold.end()
            self._recover(lease, error)
        else:
            self._state.arrive(lease)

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
