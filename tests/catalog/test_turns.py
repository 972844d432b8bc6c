"""A rank's prefetched share cannot be read, and what comes after it lands while the engine looks into why."""

import pytest

from streamq.protocol import messages as p
from tests.catalog.model import Model


@pytest.mark.parametrize("outcome", ["planned again", "taken"])
@pytest.mark.parametrize("later", ["step", "loss"])
def test_nothing_overtakes_a_share_that_has_yet_to_land(later, outcome):
    dealt = {}

    def on_notice(peer, notice):
        if isinstance(notice, p.Lost):
            dealt[notice.lease] = "loss"

    model = Model(["t"], lambda peer, plan, _: dealt.update({plan.id: plan.step}), on_notice)
    task = model.stream.tasks["t"]
    rank = model.join(fields=["x"], task="t", rank=0, world_size=1, prefetch=3)
    model.write(["a"], ["x"], [1])
    if later == "step":
        model.write(["b"], ["x"], [1])
    else:
        model.write(["b"], ["y"], [1])
        model.apply_effects()
        task.backlog.lose(model.stream.table.lookup(["b"]), "lost", "its node died")
        model.tick(0)
    model.write(["c"], ["x"], [1])
    model.apply_effects()
    order = [0, 1, 2] if later == "step" else [0, "loss", 1]
    assert dealt == dict(enumerate(order, 1))

    for id in 2, 3:
        assert not rank.confirm(id)
        rank.settle(id, "retry")
    rank.want(True)
    model.write(["d"], ["x"], [1])
    model.apply_effects()
    assert len(dealt) == 3, "it would be landed and refused again and again"

    if outcome == "planned again":
        rank.settle(1, "retry")
    turns = []
    for _ in range(3):
        model.apply_effects()
        id = next(id for id, lease in rank.leases.items() if lease.untaken)
        assert rank.confirm(id)
        rank.take(id)
        turns.append(dealt[id])
    assert turns == order
