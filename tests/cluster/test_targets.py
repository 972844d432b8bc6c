"""Which nodes the catalog picks for copies."""

import asyncio

from streamq.engine.cluster.proxy import StoreProxy
from streamq.engine.cluster.replication import Replication
from streamq.engine.cluster.roster import Roster
from streamq.protocol import cluster as m
from tests.support import eventually


async def test_a_burst_of_replicas_is_spread_before_any_store_reports_again():
    roster, sent = Roster(lambda _: None, 0.0), {name: [] for name in "abc"}
    for name, messages in sent.items():
        join = m.Join(
            name,
            m.BulkAddress(name, 1, bytes(32)),
            m.Report(1000, 0, {"memory": {"budget_bytes": 1000}}),
            None,
            None,
            name,
        )
        roster.join(StoreProxy(messages.append, join, lambda: None), name, False, join.bulk)
    replication = Replication(None, roster)
    copying = [asyncio.ensure_future(replication.replicate([roster.admit(0, id, 1, 200)], 1.0)) for id in range(8)]
    await eventually(lambda: sum(map(len, sent.values())) == 8)
    for task in copying:
        task.cancel()
    await asyncio.wait(copying)
    assert [len(messages) for messages in sent.values()] == [0, 4, 4]
