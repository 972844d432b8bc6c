"""Whose a stream is, as its name and its clients show: what a restore may rewind, and what a job has left behind."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping

from streamq.engine.catalog.stream import Stream
from streamq.errors import UsageError, name_some
from streamq.protocol.jobs import SHARED, TEMPORARY, job_of

LINGER_S = 120.0  # far longer than a client waits for its engine to come back
_DURABLE_LINGERS = 30  # a job that asked for durability may outlive a long outage
_LOOK_EVERY_S = 5.0


def opened_by(peer: int, streams: Mapping[str, Stream]) -> set[str]:
    return {name for name, stream in streams.items() if peer in stream.openers}


def tables_of(job: str, streams: Mapping[str, Stream]) -> list[Stream]:
    return [stream for name, stream in streams.items() if stream.table.schema.loose and job_of(name) == job]


def restorable(saved: Collection[str], own: set[str], streams: Mapping[str, Stream]) -> list[str]:
    """Those of a checkpoint's streams that a restore takes if it names none. `own` are known to be the caller's.

    It leaves out what is plainly another job's, and raises if there is a doubt.
    """
    colleagues = {peer for name in own & streams.keys() for peer in streams[name].openers}
    jobs, taken, unclear = {SHARED, *map(job_of, own)}, [], []
    for name in saved:
        if (old := streams.get(name)) is None or name in own or (len(saved) == 1 and not own):
            taken.append(name)
            continue
        is_foreign = bool(own and old.openers) and colleagues.isdisjoint(old.openers)
        is_foreign |= job_of(name) not in jobs
        if not old.table.seq and not (is_foreign and any(task.consumers for task in old.tasks.values())):
            taken.append(name)
        elif not is_foreign:
            unclear.append(name)
    if unclear := unclear or ([] if taken else list(saved)):
        raise UsageError(
            f"stream {name_some(unclear)} is in the checkpoint and on the engine, and may be another job's, so nothing "
            "was restored: name the streams to replace with restore(path, streams=[...])"
        )
    return taken


class Leftovers:
    """Finds the streams of temporary jobs that ended without deleting them, as a killed job does."""

    def __init__(self) -> None:
        self._due = -math.inf
        self._deserted: dict[str, float] = {}  # by job: since when no client has had a stream of it open

    def tick(self, streams: Mapping[str, Stream], now: float) -> list[Stream]:
        if now < self._due:
            return []
        self._due = now + _LOOK_EVERY_S
        jobs: dict[str, list[Stream]] = {}
        for name, stream in streams.items():
            if TEMPORARY in name and (job := job_of(name)).startswith(TEMPORARY):
                jobs.setdefault(job, []).append(stream)
        deserted = (job for job, some in jobs.items() if not any(stream.openers for stream in some))
        self._deserted = {job: self._deserted.get(job, now) for job in deserted}
        waited = ((stream, now - since) for job, since in self._deserted.items() for stream in jobs[job])
        return [stream for stream, s in waited if s >= LINGER_S * (_DURABLE_LINGERS if stream.durable else 1)]
