"""Going on from a journal whose end is bad, without deleting anything that the bad part may name. All blocking."""

from __future__ import annotations

import contextlib
import logging
import os

from streamq.engine.catalog.journal.replay import Replay
from streamq.engine.durable import journal_file
from streamq.engine.durable.journal_file import StoredJournal
from streamq.errors import StorageError
from streamq.tiers import diskio
from streamq.tiers.ssd import segment_path, segments_in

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
            diskio.remove(draft := os.path.join(directory, journal_file.DRAFT))
            diskio.create(draft, os.stat(journal.path).st_mode & 0o777)
            diskio.append(draft, 0, journal.good_bytes(), sync=True)
            diskio.replace(draft, journal.path)
            diskio.sync_directory(directory)
            return kept
    except OSError as error:
        raise StorageError(f"cannot repair {directory!r}: {error}") from None


def _set_aside(journal: StoredJournal) -> str:
    """Hard links need no room, and stay as they are, since an engine writes only to files that it has made."""
    directory = journal.directory
    kept = os.path.join(os.path.abspath(directory), f"set-aside-{journal.salt:016x}")
    try:
        diskio.make_directory(kept)
        for path in (journal.path, *(segment_path(directory, id) for id in segments_in(directory))):
            with contextlib.suppress(FileExistsError):
                diskio.link(path, os.path.join(kept, os.path.basename(path)))
        diskio.sync_directory(kept)
    except OSError as error:
        raise StorageError(f"cannot set aside the files of {directory!r}, whose journal ends badly: {error}") from None
    return kept
