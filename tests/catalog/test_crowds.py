"""Many consumers compete for one task."""

import sys

import pytest

from tests.catalog.model import Model


class Crowd:
    def __init__(self, sizes, **options):
        self.plans, self._written = [], 0
        self.model = Model(["t"], lambda peer, plan, _: self.plans.append((peer, plan.id)), None)
        self.task = self.model.stream.tasks["t"]
        self.consumers = [self.model.join(fields=["x"], task="t", batch_size=size, **options) for size in sizes]

    def put(self, count):
        keys = [str(self._written + number) for number in range(count)]
        self._written += count
        self.model.write(keys, ["x"], [1] * count)

    def wait(self):
        for consumer in self.consumers:
            consumer.want(True)


def calls_for_a_batch(consumers, waiting):
    crowd, calls = Crowd([1] * consumers), []
    crowd.wait() if waiting else crowd.put(2 * consumers)
    before = sys.getprofile()
    sys.setprofile(lambda frame, event, _: calls.append(event))
    try:
        crowd.put(1)
        (consumer := crowd.consumers[0]).take(1)
        consumer.settle(1, "ack")
        consumer.want(True)
    finally:
        sys.setprofile(before)
    assert crowd.task.ledger.acked == 1
    return len(calls)


@pytest.mark.parametrize("waiting", [True, False], ids=["idle", "backlog"])
def test_a_batch_costs_no_more_for_more_consumers(waiting):
    assert calls_for_a_batch(300, waiting) < 2 * calls_for_a_batch(3, waiting)


def test_the_longest_waiting_consumer_whose_batch_is_ready_is_served_first():
    crowd = Crowd([3, 1, 3, 2, 1], prefetch=0)
    crowd.wait()
    for count in 2, 5, 3:
        crowd.put(count)
        crowd.model.apply_effects()
    assert [peer for peer, _ in crowd.plans] == [2, 5, 1, 4, 3]
