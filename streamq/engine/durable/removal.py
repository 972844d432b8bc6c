"""Takes a stream out of a checkpoint, by writing its journal again."""

from __future__ import annotations

import os

from streamq.engine.catalog.records import Whole
from streamq.engine.durable import checkpoint_files, journal_file
from streamq.errors import StorageError
from streamq.tiers import diskio


async def remove_stream(path: str, stream: str) -> None:
    """A segment is deleted once no other stream has a unit in it."""
    try:
        if (lock := diskio.lock_directory(path, 0, shared=False)) is None:
            raise StorageError(f"cannot change {path!r}: an engine or `streamq inspect` is using it")
        try:
            records = list(journal_file.read_records(path))
            checkpoint_files.begin(path)
            journal = journal_file.JournalFile(path)
            for record in records:
                if type(record) is not Whole and getattr(record, "stream", None) != stream:
                    await journal.append([record], sync=False)
            await journal.publish()
            checkpoint_files.remove_leftovers(path)
        finally:
            os.close(lock)
    except OSError as error:
        raise StorageError(f"cannot change {path!r}: {error}") from error
