"""Which consumer gets the samples of which node. Keys begin with their node's number."""

from array import array
from random import Random

from streamq.engine.catalog import inputs
from streamq.engine.catalog.effects import Deliver
from streamq.engine.catalog.unit import Unit
from streamq.protocol import messages as p
from streamq.units.format import Column, Kind, layout_of
from tests.catalog.driver import Driver


def first_batches(samples, nodes, **options):
    """`samples` are nodes and lengths. Returns the first batch of the consumer on each of `nodes`."""
    driver, layout = Driver(["default"]), layout_of((Column("x", Kind.RAGGED, "int64"),)).encoded
    ranks = [{"rank": rank} if "world_size" in options else {} for rank in range(len(nodes))]
    seats = [driver.join(node=node, fields=["x"], prefetch=0, **options, **ranks[i]) for i, node in enumerate(nodes)]
    for number, (node, length) in enumerate(samples):
        commit = p.Commit(0, "s", 0, 64, layout, [f"{node}-{number}-{length}"], None, None, True)
        commit.lengths = array("q", [length]).tobytes()
        driver.ask(inputs.Write(0, commit, Unit(number, 1, 64, (node,))))
    for seat in seats:
        seat.want()
    plans = [effect.read.plan for effect in driver.effects if isinstance(effect, Deliver)]
    return [[tuple(map(int, key.split("-"))) for key in plan.keys] for plan in plans]


def test_ranks_get_the_same_global_batch_mostly_from_their_own_nodes_and_still_balanced():
    random = Random(0)
    samples = [(1 + number % 4, random.randint(64, 2048)) for number in range(300)]
    shares = first_batches(samples, [1, 2, 3, 4], batch_size=256, world_size=4, length_field="x")
    assert sorted(number for share in shares for _, number, _ in share) == list(range(256))
    assert [len(share) for share in shares] == [64] * 4
    assert sum(node == rank + 1 for rank, share in enumerate(shares) for node, _, _ in share) > 224
    tokens = [sum(length for _, _, length in share) for share in shares]
    assert max(tokens) - min(tokens) < 0.02 * min(tokens)


def test_balance_comes_before_locality():
    samples = [(1, 1000), (2, 10)] * 64
    shares = first_batches(samples, [1, 2], batch_size=128, world_size=2, length_field="x")
    assert [sum(length for _, _, length in share) for share in shares] == [32 * 1010] * 2


def test_the_default_order_is_kept_and_the_local_selector_prefers_the_consumers_node():
    samples = [(1 + number % 2, 1) for number in range(12)]
    numbers = lambda batches: [[number for _, number, _ in batch] for batch in batches]  # noqa: E731
    assert numbers(first_batches(samples, [2, 1], batch_size=4)) == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert numbers(first_batches(samples, [2, 1], batch_size=4, selector="local")) == [[1, 3, 5, 7], [0, 2, 4, 6]]
    assert numbers(first_batches(samples, [2], batch_size=8, selector="local")) == [[1, 3, 5, 7, 9, 11, 0, 2]]


def test_a_sample_on_a_node_with_no_consumer_is_passed_over_only_within_the_window():
    samples = [(9, 1), *[(1, 1)] * 8]
    (batch,) = first_batches(samples, [1], batch_size=6, selector="local", selector_options={"window": 3})
    assert [number for _, number, _ in batch] == [1, 2, 3, 0, 4, 5]
