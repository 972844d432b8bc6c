"""The catalog's own checks pass a sound state, and name what is wrong with a damaged one."""

import pytest

from streamq.protocol import messages as p
from tests.catalog.driver import STREAM
from tests.catalog.model import Model

DAMAGE = {
    "admitted == acked": lambda task: setattr(task.ledger, "acked", 1),
    "in one place": lambda task: task.backlog.incomplete.popitem(),
    "the totals": lambda task: setattr(task.backlog, "leased", 0),
    "leases agree": lambda task: task.consumers[0].leases.clear(),
    "groups gather": lambda task: task.backlog.ready.groups.expect([task.backlog.table.samples["a"]]),
}


@pytest.mark.parametrize("text", DAMAGE)
def test_a_task_names_the_invariant_that_it_breaks(text):
    model = Model(["t"], None, None)
    task, options = model.stream.tasks["t"], p.ConsumeOptions(fields=["x"], task="t", group_by="g", group_size=2)
    model.join(options)
    model.write(["a", "b", "c"], ["x"], [1] * 3, tags=[{"g": 1}, {"g": 1}, {"g": 2}])
    model.write(["d"], ["y"], [1])
    model.catalog.validate()
    DAMAGE[text](task)
    with pytest.raises(AssertionError, match=f"task 't' of stream 's' breaks .*{text}"):
        model.catalog.validate()


def test_waits_are_checked_against_the_table():
    model = Model(["t"], None, None)
    for request in p.Follow(1, STREAM, None, 1, "a", "x", 0), p.Pace(2, STREAM, None, 4):
        model.ask(request, 1)
        model.catalog.validate()
    model.stream.table.followed.clear()
    with pytest.raises(AssertionError, match="followed keys"):
        model.catalog.validate()


def test_a_units_count_of_live_rows_is_checked_against_the_samples():
    model = Model(["t"], None, None)
    model.write(["a", "b"], ["x"], [1, 1])
    model.catalog.validate()
    next(iter(model.stream.table.units)).live = 1
    with pytest.raises(AssertionError, match="impossible unit"):
        model.catalog.validate()
