"""What the drop-in's tables have beyond a stream: fields that link to a public sample, and conditional updates.

A link names a key of the job's public table. A plan takes the field from that sample's rows, so nothing is copied, and
each table is still stored and restored by itself. A public sample cannot be deleted while a link names it.
"""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence

from streamq.engine.catalog.samples.forks import forget_growth
from streamq.engine.catalog.samples.plan import Borrowed, Loan
from streamq.engine.catalog.samples.sample import Sample
from streamq.engine.catalog.samples.table import Table
from streamq.engine.catalog.unit import Unit
from streamq.errors import Changed, SampleNotFound, UsageError, name_some
from streamq.protocol import messages as p
from streamq.protocol.jobs import PUBLIC, job_of


def _source(public: Table | None, key: str, names: Sequence[str], lent: Mapping[str, Sample]) -> tuple[Table, Sample]:
    if public is None or (sample := lent.get(key) or public.samples.get(key)) is None:
        raise SampleNotFound(f"partition {PUBLIC!r} has no key {key!r} to link to", [key])
    whole = public.whole_fields(sample) & sample.mask
    if absent := [name for name in names if not whole & public.schema.bits.get(name, 0)]:
        raise SampleNotFound(f"{key!r} of partition {PUBLIC!r} has no field {name_some(absent)} to link to", [key])
    return public, sample


def check_link(table: Table, link: p.Link, has_tasks: bool) -> None:
    if (public := table.public) is table or has_tasks or not table.schema.loose:
        raise UsageError(f"{table.name!r} cannot have links: it is the public partition, or is consumed as a stream")
    _source(public, link.key, link.fields, {})
    table.schema.mask_of(link.fields)


def apply_link(table: Table, keys: Sequence[str], link: p.Link) -> None:
    """They have just been written to, with no fields."""
    fields = table.schema.mask_of(link.fields)
    for sample in table.lookup(keys):
        before = sample.own_rows()
        table.supersede(sample, fields)
        sample.mask |= fields
        sample.amend(
            hidden=sample.extra.hidden | fields, links=sample.extra.links | dict.fromkeys(link.fields, link.key)
        )
        table.links[link.key] += len(set(link.fields))
        table.trim(sample, before)
        table.shed(sample, fields)
    if (public := table.public) is not None and (source := public.samples.get(link.key)) is not None:
        public.preserve(source)
        source.amend(was_linked=True)


def borrowed(table: Table, samples: Sequence[Sample], fields: Sequence[str]) -> Borrowed:
    found: Borrowed = {}
    wanted, public, rows = set(fields), table.public, dict[object, list[Loan]]()
    for sample in samples:
        if links := tuple(link for link in sample.extra.links.items() if link[0] in wanted):
            if (held := table.sources.get(sample)) is not None and held[0] is public:
                found[sample] = _rows_of(table, public, links, held[1])
                continue
            if links not in rows:
                rows[links] = _rows_of(table, public, links, {})
            found[sample] = rows[links]
    return found


def _rows_of(
    table: Table, public: Table | None, links: Sequence[tuple[str, str]], lent: Mapping[str, Sample]
) -> list[Loan]:
    fields: dict[tuple[Unit, int], int] = {}
    for name, key in links:
        public, source = _source(public, key, [name], lent)
        row = source.row_with(public.schema.bits[name])
        fields[row] = fields.get(row, 0) | table.schema.bits[name]
        fields.update(((blob, 0), 0) for blob in (source.blobs or {}).get(name, ()))
    return [(unit, row, mask) for (unit, row), mask in fields.items()]


def linked(public: Table, keys: Sequence[str]) -> list[str]:
    """Those of its keys that a link names. A table that is not public has none."""
    if public.public is not public:
        return []
    tables = [s.table for name, s in public.neighbours.items() if s.table.links and job_of(name) == job_of(public.name)]
    return [key for key in keys if key in public.samples and any(key in table.links for table in tables)]


def check_unlinked(table: Table, keys: Sequence[str]) -> None:
    if held := linked(table, keys):
        raise UsageError(f"{name_some(held)} of partition {PUBLIC!r} is linked to: clear the linking keys first", held)


def unlinked(public: Table, keys: Sequence[str], stale: Container[str]) -> list[str]:
    """A key that has never been linked to is waiting for its links, unless it is among the `stale`."""
    keys = [key for key in keys if public.samples[key].extra.was_linked or key in stale]
    return sorted(set(keys).difference(linked(public, keys)))


def inspect(table: Table, request: p.Inspect) -> list[p.Inspected | None]:
    fields, names = table.schema.known(request.fields), table.schema.names
    return [
        p.Inspected(names(s.mask & ~s.extra.doomed), names(s.extra.unfinal), s.extra.links, s.stamp(fields))
        if s is not None
        else None
        for s in map(table.samples.get, request.keys)
    ]


def check_update(table: Table, keys: Sequence[str], update: p.Update, names: Sequence[str]) -> None:
    fields = table.schema.known(names)
    for key, stamp in zip(keys, update.stamps, strict=True):
        if stamp != (table.samples[key].stamp(fields) if key in table.samples else 0):
            raise Changed(f"{key!r} of {table.name!r} was written to while it was being updated", [key])


def hide(table: Table, keys: Sequence[str], fields: int) -> None:
    """These fields have just been written, and are not final."""
    for sample in table.lookup(keys):
        sample.mask &= ~fields
        sample.amend(unfinal=sample.extra.unfinal | fields)
        forget_growth(sample, fields)
