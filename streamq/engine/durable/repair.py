"""Going on from a journal whose end is bad, without deleting anything that the bad part may name. All blocking."""

from __future__ import annotations

import contextlib
import logging
import os

from streamq.engine.catalog.journal.replay import Replay
from streamq.engine.durable import journal_file
from streamq.engine.durable.journal_file import StoredJournal
from streamq.engine.node.tiers.data_dir import catalog_of, read_identity, set_aside, write_identity
from streamq.errors import StorageError
from streamq.tiers import diskio

_log = logging.getLogger(__name__)


def leave_out_torn_end(journal: StoredJournal) -> None:
    """For an engine that starts, and will delete the segments that the good frames do not name."""
    if journal.ending == "torn":
        _log.warning("%r ends in a write that a crash cut short, which is left out", journal.path)
    elif journal.ending == "doubtful":
        _log.warning(
            "%r ends in a write that is torn or damaged, which is left out. The files as they were are kept in %r: "
            "delete that if you miss nothing",
            journal.path,
            _set_aside(journal),
        )


def repair_directory(directory: str) -> str | None:
    """Cut the journal before its first bad frame. Returns where the files are kept as they were, if it had one."""
    try:
        with contextlib.ExitStack() as undo:
            if (lock := diskio.lock_directory(directory, 0)) is None:
                raise StorageError(f"cannot repair {directory!r}: an engine or `streamq inspect` is using it")
            undo.callback(os.close, lock)
            journal = StoredJournal(directory)
            Replay(journal.good_records(), directory, 0.0)
            if journal.ending == "clean":
                return None
            kept = _set_aside(journal)
            diskio.rewrite(journal.path, journal.good_bytes(), os.stat(journal.path).st_mode & 0o777)
            return kept
    except OSError as error:
        raise StorageError(f"cannot repair {directory!r}: {error}") from None


def _set_aside(journal: StoredJournal) -> str:
    """In a cluster the identity changes too, so that each store does the same when it next joins."""
    directory, occasion = journal.directory, f"{journal.salt:x}-{journal.end}"
    try:
        kept = set_aside(directory, occasion.encode(), journal_file.NAME)
        if (catalog := catalog_of(read_identity(directory))) is not None:
            write_identity(directory, f"{catalog} {occasion}")
    except OSError as error:
        raise StorageError(f"cannot set aside the files of {directory!r}, whose journal ends badly: {error}") from None
    return kept
