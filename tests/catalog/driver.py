"""Drives a catalog through its one entry point, as an engine does, with a clock that the test sets."""

from itertools import count

from streamq.engine.catalog import inputs
from streamq.engine.catalog.catalog import Catalog
from streamq.engine.catalog.effects import Notify, ReplyOnceSynced
from streamq.engine.selectors import load_selector
from streamq.protocol import messages as p

STREAM = "s"
CALL = 1 << 30  # the id of every request that is answered at once


class Driver:
    def __init__(self, tasks=None, keep_last=None):
        self.now = 0.0
        self.effects = []  # other than answers to `ask`
        self.peers = count(1)
        self.catalog = Catalog("first", load_selector)
        self.ask(p.Attach(CALL, STREAM, tasks, keep_last=keep_last))

    @property
    def stream(self):
        return self.catalog.stream(STREAM)

    def ask(self, request, peer=inputs.NO_PEER):
        """The value of its answer, if it has one at once. A failure is raised."""
        answer = None
        effects = self.catalog.handle(peer, request, self.now)
        while self.catalog.chores.queues:
            effects += self.catalog.handle(inputs.NO_PEER, inputs.Proceed(), self.now)
        for effect in effects:
            message = effect.reply if isinstance(effect, ReplyOnceSynced) else getattr(effect, "message", None)
            if isinstance(effect, Notify | ReplyOnceSynced) and getattr(message, "id", None) == CALL:
                answer = message
            else:
                self.effects.append(effect)
        if isinstance(answer, p.Failure):
            raise answer.error()
        return answer and answer.value

    def tick(self, now):
        self.now = now
        self.ask(inputs.Tick())

    def join(self, options=None, resumed=None, node=None, **named):
        seat = Seat(self, next(self.peers), options or p.ConsumeOptions(**named))
        self.ask(p.Consume(CALL, STREAM, seat.options, None, resumed, node), seat.peer)
        return seat


class Seat:
    """One consumer's connection."""

    def __init__(self, driver, peer, options):
        self._driver, self.peer, self.options = driver, peer, options

    @property
    def leases(self):
        consumers = self._driver.stream.tasks[self.options.task].consumers
        return next(consumer.leases for consumer in consumers if consumer.peer == self.peer)

    def want(self, waiting=True):
        self._driver.ask(p.Want(waiting), self.peer)

    def confirm(self, lease):
        return self._driver.ask(p.Confirm(CALL, lease), self.peer)

    def take(self, lease):
        self._driver.ask(p.Take(lease), self.peer)

    def settle(self, lease, outcome):
        self._driver.ask(p.Settle(CALL, lease, outcome), self.peer)

    def reject(self, lease, keys):
        self._driver.ask(p.Reject(CALL, lease, keys), self.peer)

    def leave(self, clean=False):
        self._driver.ask(p.Bye(CALL, clean), self.peer)
