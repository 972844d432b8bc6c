"""A table's links to the job's public table, and its updates in place. Everything here runs on the client's loop."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any

from streamq.client.arguments import check_name, check_names
from streamq.errors import Changed, SampleNotFound, UsageError, name_some
from streamq.inner.tables import Described, Tables
from streamq.protocol import messages as p
from streamq.protocol.jobs import PUBLIC

Inspected = p.Inspected
Stored = dict[str, dict[int, Any]]  # by field and row


async def link(tables: Tables, table: str, keys: list[str], public_key: str, fields: list[str]) -> None:
    intent = p.Link(check_name(public_key, "public key"), check_names(fields, "field name"))
    if not intent.fields:
        raise UsageError("the list of fields to link is empty")
    await tables.write(table, keys, {}, intent=intent)


async def clear_unlinked(tables: Tables, stale: list[str]) -> list[str]:
    return list(await tables._ask(PUBLIC, p.ClearUnlinked, check_names(stale, "key")))


async def inspect(tables: Tables, table: str, keys: list[str], stamped: list[str]) -> list[Inspected | None]:
    rows = await tables._ask(table, p.Inspect, check_names(keys, "key"), check_names(stamped, "field name"))
    return [None if row is None else Inspected(*row) for row in rows]


async def update(
    tables: Tables,
    table: str,
    keys: list[str],
    fields: list[str],
    merged: Callable[[Stored], Awaitable[dict[str, Any]]],
    final: bool,
) -> Described:
    """Write what `merged` makes of the stored values, all or none. It begins again if those change meanwhile."""
    async with tables.turn_at(table, min(check_names(keys, "key", unique=True))):
        while True:
            found = await inspect(tables, table, keys, fields)
            if linked := [key for key, row in zip(keys, found, strict=True) if row and row.links.keys() & fields]:
                raise UsageError(f"{name_some(linked)} of {table!r} links to a field to update: put a value first")
            intent = p.Update([row.stamp if row else 0 for row in found], final)
            try:
                stored = {name: await _stored(tables, table, keys, found, name) for name in fields}
            except SampleNotFound:  # it has just been cleared
                continue
            values = await merged(stored)
            try:
                return await tables.put(table, keys, values, None, True, intent)
            except Changed:
                continue


async def _stored(
    tables: Tables, table: str, keys: list[str], found: list[Inspected | None], name: str
) -> dict[int, Any]:
    rows = [at for at, row in enumerate(found) if row and name in row.fields + row.unfinal]
    values = await tables.rows(table, [keys[at] for at in rows], name, unfinal=True) if rows else []
    return dict(zip(rows, values, strict=True))
