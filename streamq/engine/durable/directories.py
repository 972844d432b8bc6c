"""Tells what a directory holds, so that none is used as another kind, whose sweep would delete its segments.

The files themselves say it. A data directory's journal begins with `Receipts`, and a checkpoint's never does. A store
has the catalog's identity and no journal. A first checkpoint has its draft journal before it has any segment.
"""

from __future__ import annotations

import os
from enum import Enum

from streamq.engine.catalog.records import Receipts
from streamq.engine.durable import journal_file
from streamq.engine.node.tiers.data_dir import IDENTITY
from streamq.errors import StorageError
from streamq.tiers.ssd import segments_in


class Kind(Enum):
    """Each value says what such a directory is, to one who took it for another kind."""

    EMPTY = "holds nothing of streamq's"
    CHECKPOINT = "is a checkpoint, which consuming would empty (`restore` copies its streams in)"
    UNFINISHED = "holds a checkpoint that was never finished"
    CATALOG = "is the data_dir of an engine or a catalog, with its durable streams"
    STORE = "is the data_dir of a store, whose journal is in its catalog's"
    SEGMENTS = f"has segments but no {journal_file.NAME} (put that back, if it was moved)"


def kind_of(directory: str) -> Kind:
    """Blocking. Raises `StorageError` if the start of a journal cannot be read."""
    names = os.listdir(directory)
    if journal_file.NAME in names:
        first = next(journal_file.read_records(directory))
        return Kind.CATALOG if isinstance(first, Receipts) else Kind.CHECKPOINT
    if IDENTITY in names:
        return Kind.STORE
    if segments_in(directory):
        return Kind.UNFINISHED if journal_file.DRAFT in names else Kind.SEGMENTS
    return Kind.EMPTY


def expect(directory: str, use: str, *kinds: Kind) -> Kind:
    """Blocking. Refuse a directory that is neither empty nor one of `kinds`. `use` completes "cannot ..."."""
    try:
        kind = kind_of(directory)
    except (OSError, StorageError) as error:
        raise StorageError(f"cannot {use}: {error}") from None
    if kind is not Kind.EMPTY and kind not in kinds:
        raise StorageError(f"cannot {use}: it {kind.value}. Give another directory, or empty this one")
    return kind
