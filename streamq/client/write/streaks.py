"""Merges small chunks. A *streak* is the small chunks that one writer has appended, in a row, to some fields of a key.

The writer keeps a copy of them, and now and then writes them again as one row, which takes the place of their many.
The engine remembers where each chunk began, and its version, so readers see no change. It takes a merge only if the
field still ends with exactly that streak, so one that has been overtaken, as by another attempt, does nothing.
"""

from __future__ import annotations

import secrets
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from streamq.client.batch.chunks import join
from streamq.protocol import messages as p
from streamq.sizes import KiB
from streamq.units.copying import is_freed

ROWS_MAX = 16  # that a streak has in the engine, before they are merged
_ROWS_MIN = 8  # that are worth merging as it ends
_BYTES_MAX = 32 * KiB  # of a field, since each merge writes all of the streak again
_CHUNKS_MIN = 32  # a chunk is small if a streak has room for this many
_KEYS_MAX = 4096  # since an episode may never be sealed
_SCALARS = {int, float, bool, type(None)}


@dataclass(eq=False, slots=True)
class _Streak:
    kinds: dict[str, object]  # of each field's chunks
    stamp: int = field(default_factory=lambda: secrets.randbits(31))
    rows: list[dict[str, Any]] = field(default_factory=list)
    chunks: int = 0
    nbytes: int = 0


def _nbytes(value: Any) -> float:
    """About what a chunk takes; or infinity, if it is empty or no copy of it is kept."""
    if type(value) is torch.Tensor:
        is_plain = value.is_cpu and value.layout is torch.strided and not value.is_quantized
        nbytes = value.nbytes if is_plain and not is_freed(value) else 0
    elif type(value) is np.ndarray:
        nbytes = value.nbytes if value.dtype.kind in "biufc" and value.dtype.isnative else 0
    elif type(value) in (list, tuple):
        nbytes = 8 * len(value) if len(value) < KiB and _SCALARS.issuperset(map(type, value)) else 0
    else:
        nbytes = len(value) if type(value) in (str, bytes) else 0
    return nbytes or float("inf")


def _copy(value: Any) -> Any:
    if type(value) is torch.Tensor:
        return value.detach().clone()
    return value.copy() if type(value) in (list, np.ndarray) else value


class Streaks:
    def __init__(
        self, budget_bytes: int, send: Callable[[str, dict[str, Any], p.Edit, Callable[[], None]], None]
    ) -> None:
        """`send` queues a write, and calls its last argument if that is refused."""
        self._bytes_max = min(_BYTES_MAX, budget_bytes // 256)
        self._send = send
        self._of: OrderedDict[str, list[_Streak]] = OrderedDict()  # by key, the least recently written first

    def note(self, key: str, edit: p.Edit, values: Mapping[str, Any]) -> None:
        """This edit is about to be queued. Queue any merge that is due ahead of it, and number its chunks."""
        chunks, streaks = edit.append or {}, self._of.pop(key, [])
        if edit.restart or edit.failure is not None:
            streaks = []
        kinds: dict[str, object] = {name: (c.form, getattr(values[name], "dtype", None)) for name, c in chunks.items()}
        nbytes = max(map(_nbytes, values.values()), default=float("inf"))
        goes_on = nbytes * _CHUNKS_MIN <= self._bytes_max and not edit.seal
        own = next((s for s in streaks if goes_on and s.kinds == kinds and s.nbytes + nbytes <= self._bytes_max), None)
        for streak in [streak for streak in streaks if streak is not own]:
            if edit.seal_all or not streak.kinds.keys().isdisjoint([*chunks, *(edit.seal or ())]):
                streaks.remove(streak)
                if streak.chunks >= _ROWS_MIN and len(streak.rows) > 1:
                    self._merge(key, streak)
        if goes_on:
            if own is None:
                streaks.append(own := _Streak(kinds))
            elif len(own.rows) >= ROWS_MAX:
                self._merge(key, own)
            for chunk in chunks.values():
                chunk.streak = own.stamp, own.chunks
            own.rows.append({name: _copy(value) for name, value in values.items()})
            own.chunks, own.nbytes = own.chunks + 1, own.nbytes + int(nbytes)
        if streaks:
            self._of[key] = streaks
            if len(self._of) > _KEYS_MAX:
                self._of.popitem(last=False)

    def _merge(self, key: str, streak: _Streak) -> None:
        def refused() -> None:
            if streak in self._of.get(key, ()):
                self._of[key].remove(streak)

        columns = {name: [row[name] for row in streak.rows] for name in streak.kinds}
        row = {name: torch.cat(c) if type(c[0]) is torch.Tensor else join(c) for name, c in columns.items()}
        streak.rows = [row]
        merge = {name: p.Merge(len(value), (streak.stamp, streak.chunks)) for name, value in row.items()}
        self._send(key, row, p.Edit(merge=merge), refused)
