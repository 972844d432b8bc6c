"""How the catalog's work grows. It is counted in lines of Python that are run, which a busy machine does not change."""

import asyncio
import sys

import pytest

from streamq.engine import slices
from streamq.engine.catalog import catalog, inputs
from streamq.engine.catalog.journal.replay import Replay
from streamq.engine.cluster import replication
from streamq.engine.cluster.roster import Roster
from streamq.protocol import messages as p
from tests.catalog.driver import CALL, STREAM
from tests.catalog.model import image_of
from tests.size import cases


def lines_of(work, results=None):
    lines, before = 0, sys.gettrace()

    def trace(*_):
        nonlocal lines
        lines += 1
        return trace

    sys.settrace(trace)
    try:
        result = work()
    finally:
        sys.settrace(before)
    if results is not None:
        results.append(result)
    return lines


@pytest.mark.parametrize(
    ("case", "small", "large", "most"),
    [
        (cases.put_beside_idle_streams, 100, 1000, 1.2),
        (cases.three_steps_after_finish, 20, 200, 11),
        (cases.stats_with_absent_seats, 256, 32768, 1.2),
        (cases.fields_one_at_a_time, 100, 1000, 12),
    ],
)
def test_the_cost_is_constant_or_linear(case, small, large, most):
    case(small)()  # a first run fills caches
    assert lines_of(case(large)) < most * lines_of(case(small))


def longest_turns(count):
    job, turns, longest = cases.Job(), [], {}
    for first in range(0, count, 16):
        job.put(range(first, first + 16))
    restored = Replay(image_of(job.stream), "checkpoint", job.now).streams[STREAM]
    handle = job.catalog.handle

    def counted(*request):
        turns.append(lines_of(lambda: handle(*request), effects := []))
        return effects[0]

    job.catalog.handle = counted
    for name, do in {
        "durable restore": lambda: job.ask(inputs.Install([restored], [STREAM])),
        "put_many": lambda: job.put(range(count, 2 * count)),
        "join": lambda: job.join(fields=["x"], group_by="uid", group_size=8, max_staleness=1),
        "advance": lambda: job.ask(p.Advance(CALL, STREAM, 5, False)),
    }.items():
        do()
        longest[name] = max(turns)
        turns.clear()
    assert job.stream.table.journalled and job.stream.tasks["default"].stats()["dropped"] == {"stale": 2 * count}
    return longest


def test_no_turn_grows_with_the_backlog(monkeypatch):
    monkeypatch.setattr(slices, "SLICE", 32)
    monkeypatch.setattr(catalog, "_KEYS_AT_ONCE_MAX", 64)
    short, long = longest_turns(1024), longest_turns(4096)
    assert [name for name in long if long[name] > 1.5 * short[name]] == [], (short, long)


async def test_a_lone_node_looks_through_its_single_copies_over_many_turns(monkeypatch):
    monkeypatch.setattr(replication, "_REPAIRS_PER_TURN", 8)
    job, turns = cases.Job(), 0
    job.ask(p.Attach(CALL, STREAM, replicas=2))
    for number in range(80):
        job.put([number])
    for unit in job.stream.table.units:
        unit.nodes, unit.place = (0,), None
    copies = replication.Replication(job.catalog, Roster(job.ask, 1.0))
    repair = asyncio.ensure_future(copies.repair(job.stream))
    while not repair.done():
        turns += 1
        await asyncio.sleep(0)
    await repair
    assert turns >= 10 and copies.short_of_replicas == 80
