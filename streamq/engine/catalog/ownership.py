"""Whose a stream is, as far as the clients that have it open can show. A restore must not rewind another job's."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from streamq.engine.catalog.stream import Stream
from streamq.errors import UsageError, name_some


def opened_by(peer: int, streams: Mapping[str, Stream]) -> set[str]:
    return {name for name, stream in streams.items() if peer in stream.openers}


def restorable(saved: Collection[str], own: set[str], streams: Mapping[str, Stream]) -> list[str]:
    """Those of a checkpoint's streams that a restore takes if it names none. `own` are known to be the caller's.

    It leaves out what is plainly another job's, and raises if there is a doubt.
    """
    colleagues = {peer for name in own & streams.keys() for peer in streams[name].openers}
    taken, unclear = [], []
    for name in saved:
        if (old := streams.get(name)) is None or name in own or (len(saved) == 1 and not own):
            taken.append(name)
            continue
        is_foreign = bool(own and old.openers) and colleagues.isdisjoint(old.openers)
        if not old.table.seq and not (is_foreign and any(task.consumers for task in old.tasks.values())):
            taken.append(name)
        elif not is_foreign:
            unclear.append(name)
    if unclear:
        raise UsageError(
            f"stream {name_some(unclear)} is in the checkpoint and on the engine, and may be another job's, so nothing "
            "was restored: name the streams to replace with restore(path, streams=[...])"
        )
    return taken
