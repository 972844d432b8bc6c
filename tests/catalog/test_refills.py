"""Members of a name whose group was given up, as time passes. Each is a straggler, or part of a refill."""

import pytest

from streamq.protocol import messages as p
from tests.catalog.model import Model


class Prompt:
    """Its first group had one member of four when its deadline passed, at 10 s."""

    def __init__(self, policy):
        self.batches, self._written = [], 0
        self.model = Model(["t"], lambda peer, plan, _: self.batches.append(plan.keys), None)
        options = {"group_by": "g", "group_size": 4, "group_deadline": 10, "group_policy": policy, "prefetch": 9}
        self.model.join(fields=["x"], task="t", **options)
        self.put(0)
        self.at(10)
        self.batches.clear()
        self._cursor = self.model.stream.table.drops.count

    def at(self, now):
        self.model.tick(now)
        self.model.apply_effects()
        self.model.check()

    def put(self, *times, edit=None):
        for now in times:
            self.at(now)
            self.model.write([str(self._written)], [] if edit else ["x"], [1], tags=[{"g": "a"}], edit=edit)
            self._written += 1
            self.at(now)

    @property
    def drops(self):
        return [(d.reason, d.keys, d.group) for d in self.model.stream.table.drops.since(self._cursor).drops]


@pytest.fixture(params=["drop", "partial"])
def prompt(request):
    return Prompt(request.param)


def test_stragglers_go_after_a_deadline_with_no_arrival_and_are_no_second_group(prompt):
    prompt.put(11, 19)
    prompt.at(28)
    assert prompt.drops == []
    prompt.at(29)
    assert (prompt.drops, prompt.batches) == ([("group_late", ["1", "2"], None)], [])


def test_a_straggler_uses_up_none_of_a_refills_time(prompt):
    prompt.put(11, 20, 23, 26, 29)
    prompt.at(100)
    assert (prompt.drops, prompt.batches) == ([("group_late", ["5"], None)], [["1", "2", "3", "4"]])


def test_a_straggler_that_fails_breaks_no_refill(prompt):
    prompt.put(11, edit=p.Edit(failure="oom"))
    prompt.put(12, 13, 14, 15)
    assert (prompt.drops, prompt.batches) == ([("failed", ["1"], None)], [["2", "3", "4", "5"]])


def test_a_refill_that_breaks_with_more_members_than_were_missing_is_reported():
    prompt = Prompt("drop")
    prompt.put(11)
    prompt.put(30, 31, 32)
    prompt.at(42)
    assert prompt.drops == [("group_late", ["1"], None), ("group_deadline", ["2", "3", "4"], "a")]


def test_a_name_is_forgotten_after_an_hour():
    prompt = Prompt("drop")
    prompt.put(3610)
    prompt.at(3620)
    assert prompt.drops == [("group_deadline", ["1"], "a")]


@pytest.mark.parametrize("stragglers", [1, 3])
def test_stale_stragglers_spoil_no_later_group_of_their_name(stragglers):
    """Else each takes in what is left of the one before, and that prompt is never trained on again."""
    batches = []
    model = Model(["t"], lambda peer, plan, _: batches.append(plan.keys), lambda peer, notice: None)
    options = {"group_by": "g", "group_size": 4, "group_policy": "drop", "max_staleness": 1}
    task = model.stream.tasks["t"]
    consumer = model.join(fields=["x"], task="t", **options)
    model.write(["failed"], [], [1], tags=[{"g": "a"}], edit=p.Edit(failure="oom"))
    for epoch, count in enumerate([stragglers, 4, 4]):
        model.ask(p.Advance(0, "s", 5 * epoch))
        keys = [f"{epoch}-{index}" for index in range(count)]
        model.write(keys, ["x"], [1] * count, tags=[{"g": "a"}] * count, version=5 * epoch)
        model.apply_effects()
        model.check()
        if epoch:
            assert batches[epoch - 1 :] == [keys], task.ledger.dropped
            consumer.take(epoch)
            consumer.settle(epoch, "ack")
    assert task.ledger.dropped == {"failed": 1, "group_late": stragglers}


def test_a_write_to_a_member_of_a_group_that_it_completes_as_stale_begins_no_new_group():
    notices = []
    model = Model(["t"], None, lambda peer, notice: notices.append(notice))
    task, options = model.stream.tasks["t"], {"group_by": "g", "group_size": 2, "max_staleness": 0}
    consumer = model.join(fields=["x"], task="t", **options)
    model.ask(p.Advance(0, "s", 1))
    model.write(["a"], ["x"], [1], tags=[{"g": "p"}], version=0)
    model.write(["a", "b"], ["x"], [1, 1], tags=[{"g": "p"}] * 2, version=0)
    model.stream.finish(None)
    consumer.want(True)
    model.apply_effects()
    assert notices == [p.End(None)]
    assert task.stats()["dropped"] == {"stale": 2}
