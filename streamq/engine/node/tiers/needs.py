"""Decides what to load for some rows of a copy that is only on disk: the whole unit, or just their stripes."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

from msgspec.structs import replace

from streamq.engine.node.tiers.copies import NOWHERE, Copy, Inventory, any_live
from streamq.protocol.messages import Piece, Plan
from streamq.sizes import KiB

Run = tuple[int, int]  # a first row and a count
_SMALL_BYTES = 16 * KiB


def is_striped_on_disk(copy: Copy) -> bool:
    return copy.offset == NOWHERE and copy.disk is not None and bool(copy.disk.stripes)


class Needs:
    def __init__(self, inventory: Inventory, loading: Collection[Copy]) -> None:
        self._inventory = inventory
        self._loading = loading
        self._soon: set[Copy] = set()  # that consumers are about to read nearly all of

    def upcoming(self, nbytes: int, *, open_only: bool) -> list[Copy]:
        """About `nbytes` of the copies and stripes that tasks will read, the soonest first.

        A resident unit that is needed for just a few of its rows is left out, since those can come back without it.
        """
        runs_of, tiered = dict[Copy, list[Run]](), bool(self._inventory.disks)
        order, beyond = list[tuple[Copy, Run]](), -nbytes // 2  # further on, it sees how much of each is needed
        for copy, row, count in self._inventory.upcoming(open_only=open_only):
            if copy in runs_of and copy.rows == 1:
                continue
            runs_of.setdefault(copy, []).append((row, count))
            if nbytes > 0:
                order.append((copy, (row, count)))
            nbytes -= copy.nbytes * count // (copy.live or 1)
            if nbytes <= beyond * tiered:
                break
        whole = {copy for copy, runs in runs_of.items() if is_striped_on_disk(copy) and self._is_whole(copy, runs)}
        divisible = (copy for copy in runs_of if tiered and copy.rows > 1 and copy in self._inventory.resident)
        seldom = {copy for copy in divisible if copy.nbytes > _SMALL_BYTES and 2 * _rows_in(runs_of[copy]) < copy.live}
        if open_only:
            self._soon = whole
        found: dict[object, Copy] = {}
        for copy, run in order:
            if copy in whole or not (is_striped_on_disk(copy) or copy in seldom):
                found[copy] = copy
            elif copy not in seldom and copy.disk is not None:
                for index in copy.disk.stripes_with(*run):
                    if any_live((stripe := self._inventory.stripe(copy, index)).kept, copy.dead):
                        found[copy, index] = stripe
        return list(found.values())

    def by_block(self, copies: Iterable[Copy]) -> set[Copy]:
        """Those that are best left on disk for a reader of ranges, so that only the blocks that it wants are read."""
        on_disk = (copy for copy in copies if copy.offset == NOWHERE and copy not in self._loading)
        return {copy for copy in on_disk if copy.disk is not None and copy.disk.by_block}

    def serve(self, wanted: Sequence[tuple[Copy, int, int]], left: Collection[Copy] = ()) -> list[list[Copy]]:
        """What to pin, load and read for each run of rows, in order; with no count or if it is `left`, the whole unit.

        Raises `Replan` if a copy lacks a row.
        """
        runs_of: dict[Copy, list[Run]] = {}
        for copy, row, count in wanted:
            if count:
                self._inventory.row_in(copy, row, count)
            if is_striped_on_disk(copy) and copy not in left:
                runs_of.setdefault(copy, []).append((row, count))
        served = {copy: iter(self._serve(copy, runs)) for copy, runs in runs_of.items()}
        return [next(served[copy]) if copy in served else [copy] for copy, _, _ in wanted]

    def narrow(self, plan: Plan, copies: list[Copy], left: Collection[Copy]) -> tuple[Plan, list[Copy]]:
        """The same rows, with stripes in place of the plan's first units where those are not needed whole."""
        if not (striped := {i for i, copy in enumerate(copies) if is_striped_on_disk(copy) and copy not in left}):
            return plan, copies
        affected = [piece for piece in plan.pieces if piece.unit in striped]
        served = self.serve([(copies[piece.unit], piece.row, piece.count) for piece in affected])
        units, numbers = list(copies), dict[Copy, int]()
        for piece, parts in zip(affected, served, strict=True):
            if units[piece.unit] is copies[piece.unit]:  # the first takes its unit's number, and the others come last
                units[piece.unit], numbers[parts[0]] = parts[0], piece.unit
            for part in parts:
                if numbers.setdefault(part, len(units)) == len(units):
                    units.append(part)
        added, cursor, pieces = len(units) - len(copies), iter(served), list[Piece]()
        for piece in plan.pieces:
            if piece.unit in striped:
                pieces += _split(piece, next(cursor), numbers)
            else:
                pieces.append(piece if piece.unit < len(copies) else replace(piece, unit=piece.unit + added))
        shared = [index if index < len(copies) else index + added for index in plan.shared]
        return replace(plan, pieces=pieces, shared=shared), units

    def _serve(self, copy: Copy, runs: list[Run]) -> list[list[Copy]]:
        if copy.disk is None or not all(count for _, count in runs) or self._is_whole(copy, runs):
            return [[copy]] * len(runs)
        indexes = [copy.disk.stripes_with(*run) for run in runs]
        stripes = {index: self._inventory.stripe(copy, index) for some in indexes for index in some}
        return [[stripes[index] for index in some] for some in indexes]

    def _is_whole(self, copy: Copy, runs: list[Run]) -> bool:
        """Each stripe costs a read for each column, and its reader some time, so a whole unit is far quicker."""
        if copy in self._loading or copy in self._soon:
            return True
        return copy not in self._inventory.stripes and 8 * _rows_in(runs) >= 7 * len(copy.kept or range(copy.rows))


def _rows_in(runs: Iterable[Run]) -> int:
    """Runs may overlap."""
    rows = end = 0
    for row, count in sorted(runs):
        rows, end = rows + max(row + count - max(row, end), 0), max(end, row + count)
    return rows


def _split(piece: Piece, parts: list[Copy], numbers: dict[Copy, int]) -> list[Piece]:
    if len(parts) == 1:
        return [replace(piece, unit=numbers[parts[0]])]
    pieces, row, end = [], piece.row, piece.row + piece.count
    for part in parts:
        assert part.kept
        count = min(part.kept[-1] + 1, end) - row
        pieces.append(Piece(numbers[part], piece.fieldset, row, piece.at + row - piece.row, count))
        row += count
    return pieces
