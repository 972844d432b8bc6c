"""What `pace` allows when messages from two connections reach the catalog in either order."""

import pytest

from streamq.engine.catalog.pacing import allowances
from streamq.protocol import messages as p
from tests.catalog.model import Model


@pytest.mark.parametrize("overtakes", [False, True])
def test_a_batch_in_hand_counts_as_trained_on_even_if_advance_overtakes_the_word_of_it(overtakes):
    plans = []
    model = Model(["t"], lambda peer, plan, _: plans.append(plan), None)
    stream, consumer = model.stream, model.join(fields=["x"], task="t", batch_size=2, max_staleness=0)
    model.write(["a", "b"], ["x"], [1, 1])
    model.apply_effects()
    assert not allowances(stream, thorough=True)[0].allows(2)
    assert consumer.confirm(plans[0].id)
    events = [lambda: consumer.take(plans[0].id), lambda: model.ask(p.Advance(0, "s", 1))]
    for event in reversed(events) if overtakes else events:
        event()
    (allowance,) = allowances(stream, thorough=True)
    assert allowance.allows(2)
    allowance.spend(2)
    assert not allowance.allows(1)
