"""Turns a plan's units that are not on its reader's node into grants at their holders."""

from __future__ import annotations

from collections.abc import Sequence

from streamq.engine.catalog.samples.plan import Read
from streamq.engine.catalog.samples.sample import HERE, Unit
from streamq.engine.cluster.roster import Roster
from streamq.net.frames import Excerpt, Grant
from streamq.protocol import messages as p


class Reach:
    """How one reader gets at the cluster's units. Its `node` is None if it has no store beside it."""

    def __init__(self, roster: Roster, node: int | None) -> None:
        self._roster = roster
        self._node = node
        self.attached = node == HERE

    def is_awaited(self, units: Sequence[Unit]) -> bool:
        return any(unit.away is not None and unit.away.awaited for unit in units)

    async def arrived(self, units: Sequence[Unit]) -> None:
        await self._roster.arrived(units)

    def address(self, read: Read) -> tuple[Read, list[Unit]]:
        """The read of what is in this process, and the other units, none of them lost.

        Units on the reader's node come first in the plan. Each other piece becomes an excerpt, from its row 0.
        """
        plan, roster, node = read.plan, self._roster, self._node
        sources = [roster.source_of(unit, node) for unit in read.units]
        near = {old: new for new, old in enumerate(index for index, source in enumerate(sources) if source == node)}
        if len(near) < len(sources):
            self._grant(read, sources, near)
        beside = [read.units[index] for index in near]
        if self.attached:
            return read._replace(units=beside), [unit for index, unit in enumerate(read.units) if index not in near]
        plan.stored = [roster.number_at(unit, node or HERE) for unit in beside]
        return read._replace(units=[]), read.units

    def _grant(self, read: Read, sources: list[int], near: dict[int, int]) -> None:
        plan, shared = read.plan, set(read.plan.shared)
        fieldsets = (
            [list(read.mirrored)] if read.mirrored else [[plan.columns[i][0] for i in s] for s in plan.fieldsets]
        )
        numbers = [self._roster.number_at(unit, source) for unit, source in zip(read.units, sources, strict=True)]
        grants: dict[int, tuple[int, Grant]] = {}
        indexes: dict[tuple[int, Excerpt], int] = {}
        plan.shared = [near[index] for index in plan.shared if index in near]
        for piece in plan.pieces:
            if (old := piece.unit) in near:
                piece.unit = near[old]
                continue
            excerpt = Excerpt(numbers[old], 0 if read.mirrored else piece.fieldset, piece.row, piece.count)
            if (index := indexes.get((source := sources[old], excerpt))) is None:
                index = indexes[source, excerpt] = len(near) + len(plan.units)
                if source not in grants:
                    grants[source] = len(grants), Grant(fieldsets, [])
                holder, grant = grants[source]
                plan.units.append(p.AtNode(holder, len(grant.excerpts)))
                grant.excerpts.append(excerpt)
                if old in shared:
                    plan.shared.append(index)
            piece.unit, piece.row = index, 0
        plan.holders = [self._roster.holder(source, grant) for source, (_, grant) in grants.items()]
