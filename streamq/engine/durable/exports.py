"""Writes units to a checkpoint's segments, from whichever node and tier they are in."""

from __future__ import annotations

from collections.abc import Sequence

import anyio
from msgspec.structs import replace

from streamq.engine.catalog.unit import Unit
from streamq.engine.cluster.replication import Replication, unit_groups
from streamq.engine.cluster.roster import Roster
from streamq.engine.node.node import Node
from streamq.engine.node.tiers.transfers import groups
from streamq.errors import EngineUnavailable, PathError, StorageError
from streamq.protocol.cluster import CATALOG_NODE
from streamq.tiers.ssd import Segments
from streamq.units.place import Place

_WRITERS = 3
_REMOTE_UNITS = 256  # at a time
_TRIES = 3


async def export_units(
    units: Sequence[Unit], disk: Segments, node: Node, roster: Roster, replication: Replication
) -> dict[int, Place | None]:
    """Their places, by id. A lost unit gets none. Each is held from this call until it is written, the oldest first."""
    inventory, places = node.inventory, dict[int, Place | None]()
    copies = [inventory.by_id[unit.id] for unit in units if unit.id in inventory.by_id]
    remote = [unit for unit in units if unit.id not in inventory.by_id]
    local_work = groups(copies)
    remote_work = (remote[first : first + _REMOTE_UNITS] for first in range(0, len(remote), _REMOTE_UNITS))
    errors: list[OSError | StorageError] = []

    async def write() -> None:
        try:
            while not errors and (group := next(local_work, None)):
                places.update(zip([c.id for c in group], await node.tiers.transfers.save(group, disk), strict=True))
                held_copies.release(group)
            while not errors and (some := next(remote_work, None)):
                await write_remote(some)
                held_units.release(some)
        except (OSError, StorageError) as error:
            errors.append(error)

    async def write_remote(some: list[Unit]) -> None:
        for _ in range(_TRIES):
            await roster.arrived(some)
            try:
                for group in unit_groups(unit for unit in some if unit.nodes and unit.id not in places):
                    assert node.fetcher is not None
                    source = roster.source_of(group[0]) if group[0].nodes else CATALOG_NODE
                    buffer, extents = await node.fetcher.read_aside(replication.grant(group))
                    written = await disk.append(buffer, [extent[:2] for extent in extents])
                    for unit, place, (_, _, kept) in zip(group, written, extents, strict=True):
                        places[unit.id] = replace(place, kept=kept)
                return
            except (EngineUnavailable, PathError) as error:
                why = str(error)
                await roster.is_alive(source)  # so that the next try goes to another copy
        raise StorageError(f"a node's units cannot be read: {why}")

    with inventory.holds.take(copies) as held_copies, roster.holds.take(remote) as held_units:
        async with anyio.create_task_group() as writers:
            for _ in range(_WRITERS):
                writers.start_soon(write)
    if errors:
        raise errors[0]
    return places
