"""Replay, and selectors that other packages bring."""

from collections import Counter

import pytest

import streamq
from tests import support
from tests.batches.helpers import GROUPS, consume, drain, drops, members, put, ranks, rest, take, together, tokens
from tests.support import task_stats

PLUGIN = """
class Longest:
    def __init__(self, random, sign=1):
        self.items, self.sign = set(), sign
        self.add, self.discard = self.items.add, self.items.remove

    def pick(self):
        return max(self.items, key=lambda item: self.sign * item.tokens)

class Raises(Longest):
    def pick(self):
        return super().pick() if len(self.items) > 2 else 1 / 0

class Exits(Longest):
    def pick(self):
        raise SystemExit("done")

class Repeats(Longest):
    def pick(self):
        return vars(self).setdefault("first", super().pick())

class Invents(Longest):
    def pick(self):
        return "a"
"""


@pytest.fixture(scope="module")
def plugin_address(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugin")
    (folder / "picky.py").write_text(PLUGIN)
    (info := folder / "picky-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: picky\nVersion: 1.0\n")
    entries = [
        f"{name.lower()} = picky:{name}" for name in ("Longest", "Raises", "Exits", "Repeats", "Invents", "Gone")
    ]
    (info / "entry_points.txt").write_text("\n".join(["[streamq.selectors]", *entries]))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)  # which `python -m` puts on the engine's path
        with support.serve("--memory", "16MiB") as engine:
            patch.undo()
            yield engine.address


@pytest.fixture
async def plugged(no_leaks, plugin_address, request):
    async with streamq.connect(plugin_address) as sq:
        stream = await sq.stream(request.node.name)
        await put(stream, "a b c", [2, 3, 1])
        await stream.finish()
        yield stream


@pytest.mark.parametrize(("sign", "order"), [(1, "bac"), (-1, "cab")])
async def test_a_selector_is_loaded_by_its_entry_point(plugged, sign, order):
    options = {"selector": "longest", "selector_options": {"sign": sign}, "length_field": "x"}
    assert await drain(plugged, batch_size=3, **options) == [list(order)]


@pytest.mark.parametrize(
    ("selector", "text"),
    [
        ("raises", "ZeroDivisionError"),
        ("exits", "SystemExit"),
        ("repeats", "not an item that it has"),
        ("invents", "picked 'a'"),
        ("gone", "cannot make selector 'gone'"),
        ("absent", "no selector 'absent'.*'longest'"),
    ],
)
async def test_a_faulty_selector_fails_its_consumer_and_loses_nothing(plugged, selector, text):
    with pytest.raises(streamq.UsageError, match=text):
        await drain(plugged, batch_size=3, selector=selector)
    assert await drain(plugged, batch_size=3) == [list("abc")]


async def test_replay_follows_its_seed_and_uses_each_sample_up_to_the_bound(client, stream):
    await client.stream(stream.name, tasks=["one", "same", "other"])
    await put(stream, keys := members("abcdefgh"))
    await stream.finish()
    options = {"selector": "uniform", "batch_size": 4, "max_uses": 3, **GROUPS}
    one, same, other = [
        await drain(stream, task=task, seed=seed, **options) for task, seed in [("one", 1), ("same", 1), ("other", 2)]
    ]
    assert one == same != other
    assert Counter(key for batch in one for key in batch) == dict.fromkeys(keys, 3)
    assert all(batch == members(key[0] for key in batch[::2]) and len(set(batch)) == len(batch) for batch in one)
    stats = await task_stats(client, stream, task="one")
    assert (stats["acked"], stats["reused"], stats["held"]) == (16, 32, 0)


async def test_ranks_replay_in_step(stream):
    await put(stream, list("abcde"))
    await stream.finish()
    async with ranks(stream, batch_size=4, selector="uniform", seed=0, max_uses=2) as consumers:
        first, second = await together(rest, consumers)
    assert len(first) == len(second)
    assert Counter(key for share in first + second for key in share) == dict.fromkeys("abcde", 2)


async def test_priority_draws_in_proportion_to_a_tag_that_can_change(stream):
    for key, weight in {"never": 0, "rare": 1, "often": 3}.items():
        await stream.put(key, {"x": tokens(key)}, tags={"error": weight})
    options = {"selector": "priority", "selector_options": {"tag": "error", "exponent": 2}, "seed": 0}
    async with consume(stream, max_uses=1000, prefetch=0, **options) as batches:
        drawn = Counter([(await take(batches))[0] for _ in range(300)])
        assert drawn.keys() == {"rare", "often"} and 15 <= drawn["rare"] <= 50
        await stream.put_many(["never", "rare", "often"], {}, tags=[{"error": weight} for weight in (1, 0, 0)])
        assert [await take(batches) for _ in range(5)] == [["never"]] * 5


async def test_a_bad_priority_is_named_and_can_be_mended(stream):
    await stream.put("a", {"x": tokens("a")}, tags={"priority": float("nan")})
    await stream.finish()
    with pytest.raises(streamq.UsageError, match="'priority' of 'a' is nan"):
        await drain(stream, selector="priority")
    await stream.put("a", {}, tags={"priority": 1})
    assert await drain(stream, selector="priority") == [["a"]]


async def test_capacity_keeps_the_newest(client, stream):
    async with consume(stream, batch_size=2, selector="uniform", max_uses=2, capacity=3, prefetch=0) as batches:
        await put(stream, "a b")
        await (await anext(batches)).ack()
        await put(stream, "c d e f")
        await stream.finish()
        assert Counter(key for batch in await rest(batches) for key in batch) == dict.fromkeys("def", 2)
    assert await drops(stream) == [("evicted", ["c"], None)]
    assert await task_stats(client, stream, "acked") == 5
