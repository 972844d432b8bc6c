"""Estimates what samples take of the engine's own memory. It is counted, since a process's size seldom falls again."""

from __future__ import annotations

from collections.abc import Sequence
from sys import getsizeof
from typing import Any

from msgspec import msgpack

from streamq.engine.catalog.samples.sample import Sample
from streamq.protocol.messages import Tags

GRAIN_BYTES = 32  # of `Sample.weight`, which is then mostly one of the small integers that Python shares
UNIT_BYTES = 600  # with its node's record of it
LIGHT_TAG_BYTES = 256  # of a sample, as they are sent
_SAMPLE_BYTES = 400  # with its places in the table and in a task's queue
_DICT_BYTES, _ITEM_BYTES = 184, 40
_FIELD_BYTES, _ROW_BYTES, _RUN_BYTES = 600, 130, 24  # of appended fields
_NESTED = {dict, list}

_encode = msgpack.Encoder().encode


def sent_bytes(tags: Sequence[Tags | None] | None) -> int:
    return len(_encode(tags)) if tags else 0


def weight_of(sample: Sample) -> int:
    nbytes = _SAMPLE_BYTES + len(sample.key) + (_size(sample.tags) if sample.tags else 0)
    for chunks in sample.chunked.values() if sample.chunked else ():
        nbytes += _FIELD_BYTES + _ROW_BYTES * len(chunks.rows) + _RUN_BYTES * len(chunks.versions)
    return nbytes // GRAIN_BYTES


def mean_weight(keys: Sequence[str], tags: Sequence[Tags | None] | None) -> int | None:
    """Of new samples, with no call for each. None if their tags are too heavy for a mean to do."""
    if (nbytes := sent_bytes(tags)) > LIGHT_TAG_BYTES * len(keys):
        return None
    return (_SAMPLE_BYTES + _DICT_BYTES * bool(tags) + (4 * nbytes + sum(map(len, keys))) // len(keys)) // GRAIN_BYTES


def _size(value: Any) -> int:
    if type(value) not in _NESTED:
        return getsizeof(value)
    items = value.values() if type(value) is dict else value
    if len(items) > 16 and _NESTED.isdisjoint(map(type, items)):
        return getsizeof(value) + _ITEM_BYTES * len(items) + len(_encode(value))
    return getsizeof(value) + sum(map(_size, items)) + (sum(map(len, map(str, value))) if items is not value else 0)
