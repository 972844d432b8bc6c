"""Which of a task's competing consumers could take a batch, so that a dispatch need not ask them all."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable
from itertools import count

from streamq.engine.catalog.tasks.leases import Consumer


def _demand(consumer: Consumer) -> Hashable:
    """The options that competing consumers may differ in, and that decide whether there is anything for one."""
    options = consumer.options
    return options.batch_size, options.max_tokens, options.on_incomplete, options.finish_grace


class WaitingList:
    """Consumers in the order that they came. Of those with the same demand, the first stands for all."""

    def __init__(self) -> None:
        self._lanes: dict[Hashable, OrderedDict[Consumer, int]] = {}
        self._lane_of: dict[Consumer, Hashable] = {}
        self._tickets = count()

    def mark(self, consumer: Consumer, listed: bool) -> None:
        if listed and consumer not in self._lane_of:
            demand = self._lane_of[consumer] = _demand(consumer)
            self._lanes.setdefault(demand, OrderedDict())[consumer] = next(self._tickets)
        elif not listed and (demand := self._lane_of.pop(consumer, None)) is not None:
            del self._lanes[demand][consumer]
            if not self._lanes[demand]:
                del self._lanes[demand]

    def serve(self, satisfy: Callable[[Consumer], bool]) -> Consumer | None:
        """`satisfy` takes a consumer out of the line, or returns False. Returns the first that is left wanting."""
        wanting: dict[Hashable, Consumer] = {}
        while heads := [next(iter(lane.items())) for demand, lane in self._lanes.items() if demand not in wanting]:
            consumer, _ = min(heads, key=lambda head: head[1])
            demand = self._lane_of[consumer]
            if not satisfy(consumer):
                wanting[demand] = consumer
        return next(iter(wanting.values()), None)


class WaitingLists:
    def __init__(self) -> None:
        self.starved = WaitingList()  # their users are waiting, and nothing is on its way
        self.prefetching = WaitingList()  # they have credit
        self.stocked: dict[Consumer, None] = {}  # they have a batch that their users have not asked for

    def review(self, consumer: Consumer, waiting: bool) -> None:
        untaken, has_slot = consumer.untaken, consumer.has_slot
        self.starved.mark(consumer, has_slot and waiting and not untaken)
        self.prefetching.mark(consumer, has_slot and untaken < consumer.options.prefetch)
        if untaken and not waiting:
            self.stocked[consumer] = None
        else:
            self.stocked.pop(consumer, None)

    def remove(self, consumer: Consumer) -> None:
        self.starved.mark(consumer, False)
        self.prefetching.mark(consumer, False)
        self.stocked.pop(consumer, None)
