"""The one way into the catalog, and the one place where its effects are carried out."""

from __future__ import annotations

import asyncio
import logging
from collections import deque
from functools import partial
from typing import Protocol, cast

from streamq.engine.catalog import inputs
from streamq.engine.catalog.catalog import Catalog
from streamq.engine.catalog.effects import (
    Deliver,
    Effect,
    Free,
    Log,
    Notify,
    Read,
    Recommit,
    Refuse,
    ReplyOnceSynced,
    Thin,
)
from streamq.engine.cluster.roster import Roster
from streamq.engine.durable.journal import Journal
from streamq.engine.turn import Turn
from streamq.errors import ProtocolError, StorageError, StreamqError
from streamq.protocol import messages as p

_log = logging.getLogger(__name__)


class Peer(Protocol):
    def notify(self, message: p.Message) -> None: ...

    def deliver(self, read: Read) -> None: ...

    def persist(self, id: int, stream: str) -> None: ...

    def refuse(self, error: StreamqError) -> None: ...

    def recommit(self, write: inputs.Write) -> None: ...


class Dispatcher:
    """No effect is pending once `submit` has returned, so the journal and the nodes never lag behind the catalog."""

    def __init__(self, catalog: Catalog, roster: Roster, journal: Journal, turn: Turn) -> None:
        self.peers: dict[int, Peer] = {}
        self._catalog = catalog
        self._roster = roster
        self._journal = journal
        self._turn = turn
        self._effects: deque[Effect] = deque()
        self._draining = self._proceeding = False

    def submit(self, request: inputs.Input, peer: int = inputs.NO_PEER) -> None:
        self._turn.changed()
        try:
            self._effects += self._catalog.handle(peer, request, self._roster.uptime.now())
        finally:
            if self._catalog.chores.queues and not self._proceeding:
                self._proceeding = True
                asyncio.get_running_loop().call_soon(self._proceed)
        if self._draining:  # an effect has led to this request, whose own effects wait their turn
            return
        self._draining = True
        while self._effects:
            effect = self._effects.popleft()
            try:
                self._carry_out(effect)
            except Exception as error:  # noqa: BLE001 - the effects after it, such as journal records, must not be lost
                _log.exception("an effect of the catalog failed")
                if (waiting := self.peers.get(getattr(effect, "peer", inputs.NO_PEER))) is not None:
                    waiting.refuse(ProtocolError(f"the engine could not answer: {error!r}"))
        self._draining = False

    def _proceed(self) -> None:
        self._proceeding = False
        if self._turn.steps:  # else the engine is stopping
            with self._turn:
                self.submit(inputs.Proceed())

    def _carry_out(self, effect: Effect) -> None:
        if isinstance(effect, Free):
            units = [effect.unit]
            while self._effects and type(more := self._effects[0]) is Free:
                units.append(more.unit)
                self._effects.popleft()
            self._roster.free(*units)
        elif isinstance(effect, Log):
            self._journal.append(effect.record)
        elif isinstance(effect, Thin):
            self._roster.thin(effect.units)
        elif (peer := self.peers.get(effect.peer)) is None:
            if isinstance(effect, Recommit):
                self._effects += map(Free, cast(inputs.Write, effect.write).units)
        elif isinstance(effect, Notify):
            peer.notify(effect.message)
        elif isinstance(effect, Deliver):
            peer.deliver(effect.read)
        elif isinstance(effect, ReplyOnceSynced):
            self._journal.then(partial(_answer, peer, effect.reply))
        elif isinstance(effect, Refuse):
            peer.refuse(effect.error)
        elif isinstance(effect, Recommit):
            peer.recommit(cast(inputs.Write, effect.write))
        else:
            peer.persist(effect.id, effect.stream)


def _answer(peer: Peer, reply: p.Reply, error: StorageError | None) -> None:
    peer.notify(reply if error is None else p.Failure.of(reply.id, error))
