"""Samples that begin with another's values, and samples that give up some of theirs. Neither moves a byte.

Either may be left with rows that have more fields than it has. Its `mask` alone says which it has.
"""

from __future__ import annotations

from collections.abc import Sequence

from streamq.engine.catalog.samples.sample import Sample
from streamq.engine.catalog.samples.table import Table
from streamq.errors import SampleNotFound, SchemaError, name_some
from streamq.protocol.messages import Fork


def check_fork(table: Table, keys: Sequence[str], fork: Fork) -> None:
    [source], where = table.lookup([fork.key]), f"{fork.key!r} of stream {table.name!r}"
    if taken := [key for key in keys if key in table.samples]:
        raise SchemaError(f"{where} cannot be forked to {name_some(taken)}, which exists: delete() that first", taken)
    if source.failure is not None:
        raise SchemaError(f"{where} cannot be forked, since it was marked failed: {source.failure}", [fork.key])
    readable = table.readable(source)
    if absent := [name for name in fork.fields or () if not readable & table.schema.bits.get(name, 0)]:
        raise SampleNotFound(f"{where} has no field {name_some(absent)} to fork", [fork.key])


def apply_fork(table: Table, forks: Sequence[Sample], fork: Fork) -> None:
    """They have just been created, with no fields."""
    source, bits = table.samples[fork.key], table.schema.bits
    fields = table.readable(source) & (-1 if fork.fields is None else table.schema.mask_of(fork.fields))
    table.preserve(source)
    source.amend(inherited=source.extra.inherited | (table.whole_fields(source) & fields))
    links = {name: key for name, key in source.extra.links.items() if bits[name] & fields}
    hidden = source.extra.hidden | (((1 << len(bits)) - 1) & ~fields)
    for sample in forks:
        sample.mask, sample.parts = source.mask & fields, source.parts
        sample.chunked = {n: c.fork() for n, c in (source.chunked or {}).items() if bits[n] & fields} or None
        sample.blobs = {name: units for name, units in (source.blobs or {}).items() if bits[name] & fields} or None
        sample.amend(hidden=hidden, inherited=sample.mask, links=links)
        table.adopt(sample)
        if source.tags:
            sample.tags = {**source.tags, **sample.tags} if sample.tags else source.tags
        if known := [each for each in (sample.version, source.version, source.newest) if each is not None]:
            sample.version, sample.newest = min(known), max(known)


def prune(table: Table, sample: Sample, fields: int, later: int) -> None:
    """Delete `fields`. Those in `later` only vanish from reads by key, since a task is yet to get them."""
    table.preserve(sample)
    before = sample.own_rows()
    table.supersede(sample, fields)
    sample.mask &= ~fields
    sample.amend(hidden=sample.extra.hidden | fields, doomed=sample.extra.doomed | later)
    forget_growth(sample, fields)
    table.trim(sample, before)
    table.shed(sample, fields)
    if sample.key in table.followed:
        table.stirred.add(sample.key)


def forget_growth(sample: Sample, fields: int) -> None:
    """Drop the writes that added only these fields, or a sample that gets and loses one would grow for ever."""
    if not (fields and sample.grown):
        return
    masks = [mask & ~fields for mask in sample.grown[::2]]
    writes = zip(masks, [*masks, sample.mask][1:], sample.grown[1::2], strict=True)
    sample.grown = tuple(number for before, after, seq in writes if before != after for number in (before, seq))
