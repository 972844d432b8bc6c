"""A batch of many units is resolved on arrays, to the same columns."""

import random
from itertools import combinations, product

import numpy as np
import pytest
import torch

from streamq.client.batch.locate.grid import Grid
from streamq.paths import runs, shm
from streamq.paths.driver import Runs, Source
from streamq.paths.shm import gather
from streamq.units import copying
from tests.support import assert_same


@pytest.mark.parametrize("seed", range(4))
async def test_rows_of_many_units_come_back_in_any_order(client, stream, seed, monkeypatch):
    rng, samples, used, spans = random.Random(seed), {}, [], Grid.spans
    monkeypatch.setattr(Grid, "spans", lambda *args: (used.extend(found := spans(*args)), found)[1])
    monkeypatch.setattr(copying, "_RANGES_PER_CALL", [1024, 7][seed % 2])
    monkeypatch.setattr(shm, "LOCKED_BYTES_MAX", (seed == 3) << 30)
    if seed == 2:  # as in a sandbox
        monkeypatch.setattr(copying, "_write_ranges", lambda *_: -1)

    def sample():
        holed = seed % 2 and rng.random() < 0.1
        return {
            "ids": torch.arange(rng.randrange(4)) + rng.randrange(99),
            "text": "x" * rng.randrange(9),
            "reward": None if holed else torch.tensor(rng.random()),
            "square": torch.ones(2, rng.randrange(3)) if seed > 1 else torch.ones(2),
        }

    for unit in range(30):
        rows = {f"{unit}-{row}": sample() for row in range(rng.choice([1, 1, 3]))}
        fields = rng.sample(list(sample()), 4)  # so that the layouts differ
        for some in (fields[:2], fields[2:]) if unit % 5 == 0 else (fields,):
            await stream.put_many(list(rows), {name: [row[name] for row in rows.values()] for name in some})
        samples |= rows
    for keys, copy in product((list(samples), rng.sample(list(samples), 25)), (True, False)):
        batch = await stream.get(keys, copy=copy)
        for name in batch.fields:
            for row, key in enumerate(keys):
                if samples[key][name] is None:
                    assert not batch.valid(name)[row]
                else:
                    assert_same(batch[name][row], samples[key][name])
    in_runs, used[:] = [span[0].runs is not None for span in used], []
    assert any(in_runs)


def test_any_part_of_some_runs_is_copied():
    block, ranges = bytearray(range(200)), [(50, 3), (9, 0), (0, 10), (100, 1), (7, 0), (20, 6)]
    source = Source("dram", memoryview(block), runs=Runs(np.array(ranges), 20))
    whole = b"".join(block[start : start + nbytes] for start, nbytes in ranges)
    for start, end in combinations(range(21), 2):
        for copies in (one := [(source, start, 1, end - start)], runs.spelled_out(one)):
            gather(copies, memoryview(target := bytearray(end - start + 2)))
            assert target == b"\0" + whole[start:end] + b"\0"
