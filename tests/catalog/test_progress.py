"""How many producers `pace` lets through: all that staleness allows, and no more while nothing is wrong."""

from itertools import count

import pytest

from streamq.engine.catalog import pacing
from streamq.protocol import messages as p
from tests.catalog.driver import STREAM
from tests.catalog.model import Model


class Job(Model):
    """200 producers wait for a permit of one sample each. They share a peer with the model's writes."""

    def __init__(self, *stages, fields=("x",), **options):
        self.permits, self.plans, self._keys = [], {}, count()
        super().__init__(["t", *stages], self._planned, self._answered)
        self.trainer = self.join(fields=list(fields), task="t", **{"max_staleness": 0, "prefetch": 0} | options)
        self.trainer.want()

    def _planned(self, peer, plan, _):
        self.plans[peer] = plan

    def _answered(self, peer, notice):
        self.permits.append(notice.id)

    def queue(self):
        for id in range(1, 201):
            self.ask(p.Pace(id, STREAM, None, 1))
        return self.wait(0)

    def wait(self, seconds):
        self.tick(self.now + seconds)
        self.apply_effects()
        return len(self.permits)

    def make(self, samples, length=1):
        for _ in range(samples):
            self.write([str(next(self._keys))], ["x"], [length], version=self.stream.table.version)
            self.ask(p.Withdraw(self.permits.pop(0)))
        return self.wait(0)

    def train(self):
        self.trainer.take(lease := self.plans.pop(self.trainer.peer).id)
        self.trainer.settle(lease, "ack")


def test_with_a_token_budget_the_first_samples_are_made_at_once():
    job = Job(max_tokens=100, length_field="x")
    assert job.queue() == 200
    job = Job(max_tokens=100, length_field="x")
    job.write(["first"], ["x"], [10])
    assert job.queue() == 9


@pytest.mark.parametrize("staleness", [0, 1])
def test_a_versions_worth_is_told_or_learnt(staleness):
    assert Job(batch_size=2, max_staleness=staleness, batches_per_version=8).queue() == 16 * (staleness + 1)
    job = Job(batch_size=2, max_staleness=staleness)
    assert job.queue() == 2 * (staleness + 1)
    for step in range(8):
        if step:
            job.trainer.want()
            job.wait(0)
        job.make(2)
        job.train()
    job.ask(p.Advance(0, STREAM, 1))
    assert job.wait(0) == 16 * (staleness + 1)


def test_stages_that_will_fill_their_batches_cost_no_extra_sample():
    job = Job("ref", "monitor", fields=["x", "y"], batch_size=16)
    job.join(fields=["x"], task="ref", batch_size=8).want()
    job.join(fields=["x"], task="monitor", batch_size=16).want()
    assert job.queue() == 16
    assert [job.make(4) for _ in range(4)] == [12, 8, 4, 0]
    assert job.wait(29) == 0


def test_a_slow_reward_is_waited_for_once_it_is_known_to_be_slow():
    job = Job(fields=["x", "y"], batch_size=2)
    assert (job.queue(), job.make(2), job.wait(29), job.wait(1)) == (2, 0, 0, 2)
    job.wait(10)
    job.write(["0", "1"], ["y"], [1, 1])
    job.make(2)
    job.train()
    job.trainer.want()
    assert (job.wait(0), job.wait(79), job.wait(1)) == (0, 0, 2)


def test_a_token_budget_does_not_start_a_whole_dataset_before_any_length_is_known():
    job = Job(max_tokens=1 << 20, length_field="x")
    for id in range(1, 1001):
        job.ask(p.Pace(id, STREAM, None, 8))
    assert job.wait(0) == 128


def test_the_queue_of_a_stage_that_is_busy_is_not_abandoned():
    job = Job("judge", fields=["x", "y"], batch_size=8)
    judge = job.join(fields=["x"], task="judge", batch_size=2, prefetch=0)
    judge.want()
    assert (job.queue(), job.make(8)) == (8, 0)
    judge.take(job.plans[judge.peer].id)
    assert [job.wait(31) for _ in range(3)] == [0, 0, 0]


def test_a_trainer_that_waits_for_a_replica_lacks_no_sample():
    job = Job(batch_size=2, replica_rank=0, replica_size=2)
    assert (job.queue(), job.make(2)) == (2, 0)


def test_a_long_backlog_is_not_scanned_at_every_tick_or_for_each_producer_that_times_out(monkeypatch):
    job, scans = Job(fields=["x", "y"], batch_size=10_000), []
    job.write([str(key) for key in range(10_000)], ["x"], [1] * 10_000)
    monkeypatch.setattr(pacing, "abandoned", lambda stream: scans.append(stream) or {})
    for id in range(1, 101):
        job.ask(p.Pace(id, STREAM, 0.1, 1))
    assert [job.wait(0.04) for _ in range(4)] == [0, 0, 100, 100]
    assert len(scans) == 2
