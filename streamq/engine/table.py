"""A stream's samples, by key, and the rows of units that they refer to."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from copy import copy

from streamq.engine.effects import Effect, Free, Log
from streamq.engine.journal.records import Record
from streamq.engine.records import Sample, Unit
from streamq.engine.schema import Schema
from streamq.errors import SampleNotFound, name_some
from streamq.protocol import Tags

FREED_WINDOW_S = 60.0
FREED_KEYS_MAX = 65536


class FreedKeys:
    """Keys freed in the last `FREED_WINDOW_S`, or the last `FREED_KEYS_MAX` if fewer; and at most twice that."""

    def __init__(self) -> None:
        self.recent: set[str] = set()
        self._older: set[str] = set()
        self._since = 0.0

    def age(self, now: float) -> None:
        if now - self._since >= FREED_WINDOW_S or len(self.recent) >= FREED_KEYS_MAX:
            self.recent, self._older, self._since = set(), self.recent, now

    def among(self, keys: Sequence[str]) -> list[str]:
        if self.recent.isdisjoint(keys) and self._older.isdisjoint(keys):
            return []
        return [key for key in keys if key in self.recent or key in self._older]

    def forget(self, keys: Sequence[str]) -> None:
        self.recent.difference_update(keys)
        self._older.difference_update(keys)


class Table:
    def __init__(self, name: str, effects: list[Effect]) -> None:
        self.name = name
        self.effects = effects
        self.schema = Schema(name)
        self.samples: dict[str, Sample] = {}
        self.units: dict[Unit, None] = {}  # oldest first
        self.frayed: set[Unit] = set()  # that have lost a row, but not all, since somebody last asked
        self.journalled = False
        self._watchers: dict[object, dict[Sample, Sample]] = {}
        self.freed = FreedKeys()
        self.free_when = -1  # the tasks that must be done with a sample; -1, which never is, while samples are kept
        self.closed = False
        self.failure: str | None = None
        self.written_at = 0.0
        self.seq = 0

    def write(
        self,
        unit: Unit,
        keys: Sequence[str],
        tags: Sequence[Tags | None] | None,
        versions: Sequence[int | None] | None,
        now: float,
    ) -> tuple[list[Sample], list[tuple[Sample, int]]]:
        """Returns the new samples, and the older ones that gained a field, each with the mask that it had."""
        samples, mask, seq = self.samples, unit.mask, self.seq
        nothing = [None] * len(keys)
        created, grown = [], []
        unit.live = len(keys) if mask else 0
        for row, (key, tag, version) in enumerate(zip(keys, tags or nothing, versions or nothing, strict=True)):
            seq += 1
            part = (unit, row) if mask else ()
            sample = samples.get(key)
            if sample is None:
                samples[key] = sample = Sample(key, now, seq, mask, part, tag, version)
                created.append(sample)
                continue
            if self._watchers:
                self._preserve(sample)
            if mask & sample.mask:
                self._drop_shadowed(sample, mask)
            sample.parts = part + sample.parts
            if mask & ~sample.mask:
                grown.append((sample, sample.mask))
                sample.grown += (sample.mask, seq)
                sample.mask |= mask
            if tag:
                sample.tags = {**sample.tags, **tag} if sample.tags else tag
            if version is not None and (sample.version is None or version < sample.version):
                sample.version = version
        self.seq, self.written_at = seq, now
        if mask:
            self.units[unit] = None
        else:
            self.effects.append(Free(unit))
        return created, grown

    def lookup(self, keys: Sequence[str]) -> list[Sample]:
        try:
            return [self.samples[key] for key in keys]
        except KeyError:
            absent = [key for key in keys if key not in self.samples]
            raise SampleNotFound(f"stream {self.name!r} has no key {name_some(absent)}", absent) from None

    def mark_done(self, samples: Iterable[Sample], task_bit: int) -> None:
        free_when, freed = self.free_when, self.freed.recent
        for sample in samples:
            if self._watchers:
                self._preserve(sample)
            sample.done |= task_bit
            if sample.done == free_when:
                self.remove(sample)
                freed.add(sample.key)

    def remove(self, sample: Sample) -> None:
        if self._watchers:
            self._preserve(sample)
        del self.samples[sample.key]
        parts = sample.parts
        for index in range(0, len(parts), 2):
            self._let_go(parts[index], parts[index + 1])
        sample.gone, sample.parts = True, ()

    def log(self, record: Record) -> None:
        if self.journalled:
            self.effects.append(Log(record))

    def watch(self, watcher: object) -> dict[Sample, Sample]:
        """From now on, a sample that changes first leaves a copy of itself in this dict."""
        return self._watchers.setdefault(watcher, {})

    def unwatch(self, watcher: object) -> None:
        del self._watchers[watcher]

    def _preserve(self, sample: Sample) -> None:
        for originals in self._watchers.values():
            if sample not in originals:
                originals[sample] = copy(sample)

    def _drop_shadowed(self, sample: Sample, covered: int) -> None:
        kept: list[object] = []
        for unit, row in sample.rows():
            if unit.mask & ~covered:
                kept += unit, row
                covered |= unit.mask
            else:
                self._let_go(unit, row)
        sample.parts = tuple(kept)

    def _let_go(self, unit: Unit, row: int) -> None:
        unit.live -= 1
        if unit.live:
            if unit.dead is None:
                unit.dead = bytearray(unit.rows)
            unit.dead[row] = 1
            self.frayed.add(unit)
        else:
            del self.units[unit]
            self.frayed.discard(unit)
            self.effects.append(Free(unit))
