"""Which streams a checkpoint or a restore takes. A drop-in job's are saved under plain names, for any job to load."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import TypeVar

from msgspec.structs import replace

from streamq.engine.catalog import ownership
from streamq.engine.catalog.journal.replay import Replay
from streamq.engine.catalog.records import Record
from streamq.engine.catalog.stream import Stream
from streamq.errors import UsageError, name_some
from streamq.protocol.jobs import SHARED, job_of, prefix_of
from streamq.protocol.messages import Attach, Checkpoint, Restore

R = TypeVar("R", bound=Record)


def to_save(request: Checkpoint, streams: Mapping[str, Stream]) -> list[Stream]:
    if request.job is not None:
        return ownership.tables_of(request.job, streams)
    if absent := [name for name in request.streams or () if name not in streams]:
        raise UsageError(f"there is no stream {name_some(absent)} to checkpoint: streams() lists those there are")
    return [streams[name] for name in dict.fromkeys(request.streams or streams)]


def to_restore(request: Restore, peer: int, replay: Replay, streams: Mapping[str, Stream]) -> list[str]:
    saved = list(replay.streams)
    if request.job is not None:
        return [table.name for table in ownership.tables_of(request.job, replay.streams)]
    if request.streams is None:
        own = ownership.opened_by(peer, streams)
        is_same_job = not own or not own.isdisjoint(replay.own)  # as the client that wrote it
        return ownership.restorable(saved, own | replay.own if is_same_job else own, streams)
    if absent := [name for name in request.streams if name not in replay.streams]:
        raise UsageError(f"the checkpoint has no stream {name_some(absent)}: it has {name_some(saved) or 'none'}")
    return list(dict.fromkeys(request.streams))


def add_emptied(job: str, replay: Replay, streams: Mapping[str, Stream]) -> None:
    """The job's tables that the checkpoint lacks are restored as empty ones."""
    for old in ownership.tables_of(job, streams):
        if old.name not in replay.streams:
            replay.new_stream(old.name).configure(Attach(0, old.name, keep=old.keep, loose=old.table.schema.loose))


def _moved(records: Iterable[R], source: str, target: str) -> Iterator[R]:
    """Make one job's streams another's, and leave out those of the other jobs."""
    for record in records:
        if (name := getattr(record, "stream", None)) is None:
            yield record
        elif job_of(name) == source:
            yield replace(record, stream=prefix_of(target) + name.removeprefix(prefix_of(source)))


def as_saved(records: Iterable[R], job: str | None) -> Iterable[R]:
    return records if job is None else _moved(records, job, SHARED)


def as_loaded(records: Iterable[R], job: str | None) -> Iterable[R]:
    return records if job is None else _moved(records, SHARED, job)
