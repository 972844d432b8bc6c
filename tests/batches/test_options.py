"""Options that contradict each other, or could never fill a batch."""

import pytest

import streamq
from tests.batches.helpers import GROUPS, consume, put, take

REFUSED = {
    "needs group_size=": {"group_by": "g"},
    "needs group_by=": {"group_deadline": 1},
    "multiple of group_size=2": GROUPS | {"batch_size": 3},
    "group_policy": GROUPS | {"group_policy": "pad"},
    "group_deadline": GROUPS | {"group_deadline": float("nan")},
    "group_size": {"group_by": "g", "group_size": 0},
    "needs length_field=": {"max_tokens": 5},
    "needs world_size=": {"rank": 0},
    "rank from 0 to 1, not 2": {"rank": 2, "world_size": 2},
    "replica_rank from 0 to 1, not None": {"replica_size": 2},
    "global batch": GROUPS | {"rank": 0, "world_size": 2, "batch_size": 2},
    "global budget": {"rank": 0, "world_size": 2, "max_tokens": 1, "length_field": "x"},
    "needs max_staleness=": {"on_stale": "keep"},
    "max_staleness": {"max_staleness": -1},
    "never hold a batch": {"batch_size": 4, "capacity": 3},
    "seed= does nothing": {"seed": 1},
    "no option 'groupby'": {"groupby": "g"},
}


async def test_they_are_refused_by_the_call_itself(stream):
    for text, options in REFUSED.items():
        with pytest.raises(streamq.UsageError, match=text):
            stream.consume(["x"], **options)


async def test_a_consumer_that_disagrees_with_its_task_is_refused_and_disturbs_nobody(stream):
    options = {"world_size": 2, "batch_size": 4, **GROUPS}
    await put(stream, "a-0 a-1 b-0 b-1")
    async with consume(stream, rank=0, **options) as batches:
        for text, changes in {
            "already has a consumer as rank 0": {"rank": 0},
            "with batch_size=4, not 8": {"batch_size": 8},
            "with max_staleness=None, not 1": {"max_staleness": 1},
            "with world_size=2, not None": {"rank": None, "world_size": None},
            "only ranks with another replica_rank": {"fields": ["y"]},
        }.items():
            with pytest.raises((streamq.SchemaError, streamq.UsageError), match=text):
                await anext(consume(stream, **{"rank": 1, **options, **changes}))
        assert await take(batches) == ["a-0", "a-1"]
