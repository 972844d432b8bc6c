"""Batches of whole groups, bounded in staleness and shared among ranks."""

from collections import Counter
from functools import partial
from itertools import count
from typing import Any

import numpy as np
import torch

from streamq.bench import data
from streamq.bench.data import GROUP_SIZE, RANKS
from streamq.bench.results import Settings
from streamq.bench.workloads import host
from streamq.bench.workloads.timing import Measured, Open, repeat

METHODS = {
    "grouped_rollout": "The rollout workload with groups of 8, max_staleness=2 and 4 ranks in one process, which share "
    "each batch of 256. Plain and grouped rounds take turns. The spread is the ranks' largest count of response tokens "
    "less the smallest, over the mean, in the worst batch.",
    "grouped_backlog": "The backlog workload with the same options. A batch's time ends when every rank has its share.",
}


async def rollout(open_queue: Open, settings: Settings) -> Measured:
    shape, seeds, spreads = (data.BATCH_SIZE, host.ROLLOUT_BATCHES), count(), []
    async with open_queue(False, *shape) as plain, open_queue(True, *shape) as grouped:

        async def turn() -> tuple[float, float]:
            rate = partial(host.rollout_rate, seeds=seeds)
            return await rate(plain), await rate(grouped, inspect=lambda rows: spreads.append(_spread_percent(rows)))

        rates = await repeat(turn, settings.quick, warmups=1, least=3, fill_s=6)
    for case, column in zip(["plain", "grouped"], zip(*rates, strict=True), strict=True):
        yield case, "samples/s", list(column)
    yield "token spread", "%", [max(spreads)]


def _spread_percent(rows: data.Rows) -> float:
    """`rows` has the ranks' equal shares, one after the other."""
    if set(Counter(map(data.group_of, rows["uid"])).values()) != {GROUP_SIZE}:
        raise data.WrongResult("a batch holds part of a group")
    tokens = np.array([len(row) for row in rows["responses"]]).reshape(RANKS, -1).sum(axis=1)
    return 100 * np.ptp(tokens) / tokens.mean()


async def backlog(open_backlog: Open, settings: Settings) -> Measured:
    depths = [1_000, 100_000 if settings.quick else 1_000_000]
    async for measured in host.backlog_at(depths, _GroupedLine, open_backlog, settings):
        yield measured


class _GroupedLine(host.Line):
    """A batch is a list of the ranks' shares, which together hold the oldest groups in any order."""

    FIELDS = ("number", "responses")
    _RESPONSES = tuple(torch.arange(length, dtype=torch.int32) for length in range(1, 14))

    def _check(self, batch: Any, keys: list[str], columns: data.Rows) -> None:
        rows = data.merged(batch, self.FIELDS)
        order = np.argsort([int(number) for number in rows["number"]])
        data.check_rows(columns, {name: [column[row] for row in order] for name, column in rows.items()})

    def _columns(self, numbers: np.ndarray) -> data.Rows:
        responses = [self._RESPONSES[number % len(self._RESPONSES)] for number in numbers.tolist()]
        return {"number": torch.from_numpy(numbers), "responses": responses}
