"""Says where a plan's units are: on its reader's own node, or at other nodes, with a grant to read them there."""

from __future__ import annotations

from msgspec.structs import replace

from streamq.engine.catalog.effects import Read
from streamq.engine.cluster.roster import Roster
from streamq.errors import UNIT_LOST, SampleLost, name_some
from streamq.net.frames import INLINE_BYTES_MAX, Excerpt, Grant
from streamq.protocol import messages as p
from streamq.units.format import BLOB


def address(read: Read, node: int | None, roster: Roster) -> p.Plan:
    """`node` is the reader's, if it has one. The units there come first, and `stored` has their ids.

    Each piece of another unit becomes an excerpt, from its row 0. Raises `SampleLost` if a row is on no node.
    """
    plan, units = read.plan, read.units
    if any(not unit.nodes or unit in roster.lost_rows for unit in units):
        _check_rows(read, roster)
    sources = [unit.nodes[0] if len(unit.nodes) == 1 else roster.source_of(unit, node) for unit in units]
    near = {old: new for new, old in enumerate(index for index, source in enumerate(sources) if source == node)}
    stored = [units[index].id for index in near]
    if len(near) == len(units):
        return replace(plan, stored=stored)
    fieldsets = [[*read.mirrored, BLOB]] if read.mirrored else [[plan.columns[i][0] for i in s] for s in plan.fieldsets]
    grants: dict[int, tuple[int, Grant]] = {}
    indexes, count = dict[Excerpt, int](), len(near)
    pieces, spots, shared = list[p.Piece](), list[p.Location](), [near[i] for i in plan.shared if i in near]
    for piece in plan.pieces:
        if piece.unit in near:
            pieces.append(replace(piece, unit=near[piece.unit]))
            continue
        unit, source = units[piece.unit], sources[piece.unit]
        excerpt = Excerpt(unit.id, 0 if read.mirrored else piece.fieldset, piece.row, piece.count)
        if (index := indexes.setdefault(excerpt, count)) == count:
            count += 1
            if source not in grants:
                grants[source] = len(grants), Grant(fieldsets, [], plan.ranged and plan.readers == 1)
            holder, grant = grants[source]
            spots.append(p.AtNode(holder, len(grant.excerpts)))
            grant.excerpts.append(excerpt)
            if unit.shared:
                shared.append(index)
        pieces.append(p.Piece(index, piece.fieldset, 0, piece.at, piece.count))
    holders = [roster.holder(source, grant) for source, (_, grant) in grants.items()]
    return replace(plan, pieces=pieces, units=spots, shared=shared, holders=holders, stored=stored)


def short_cut(read: Read, plan: p.Plan, inbox: p.Inbox, roster: Roster) -> bool:
    """Have the holder answer a small get whose rows are all there. It hears of this before it is told to free them."""
    if plan.stored or plan.ranged or len(plan.holders) != 1 or (node := plan.holders[0].node) not in inbox.nodes:
        return False
    units = read.units
    if sum([units[x.unit].nbytes * x.count // units[x.unit].rows for x in read.plan.pieces]) > INLINE_BYTES_MAX:
        return False
    roster.members[node].node.deliver(inbox.secret, plan)
    return True


def _check_rows(read: Read, roster: Roster) -> None:
    keys: dict[str, None] = {}
    for piece in read.plan.pieces:
        unit = read.units[piece.unit]
        if lost := roster.lost_rows.get(unit) if unit.nodes else range(unit.rows):
            keys.update((read.plan.keys[piece.at + i], None) for i in range(piece.count) if piece.row + i in lost)
    if keys:
        raise SampleLost(f"{name_some(list(keys))} cannot be read: {UNIT_LOST}", list(keys))
