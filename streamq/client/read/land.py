"""Lands a plan: in a slot, in private memory, or nowhere, as views."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from streamq.client.batch.chunks import read_columns
from streamq.client.batch.contents import Contents, tensor_in
from streamq.client.batch.inside import Field, select
from streamq.client.batch.locate.heads import Heads
from streamq.client.batch.locate.leaves import Opened, Units
from streamq.client.batch.padding import lay_out
from streamq.client.batch.padding_options import Layout
from streamq.client.batch.ranges import CutArrays
from streamq.client.batch.resolve import Tensors, Values
from streamq.client.connection.arena import ArenaMapping
from streamq.client.connection.link import Hold, Link
from streamq.client.read.collector import CollectorPaused
from streamq.client.read.from_disk import read_blocks, read_spilled
from streamq.client.read.from_nodes import Grants, open_excerpts
from streamq.client.read.leaves import LeafLanding
from streamq.client.read.slots import Slot
from streamq.devices import Device
from streamq.errors import PathError, ProtocolError
from streamq.net.bulk import BulkPool
from streamq.paths.driver import CPU, NO_MEMORY, Copy, Pool, Route, Source, Target
from streamq.paths.lanes import Lanes, Range, tensor_of
from streamq.paths.router import Choice, Router
from streamq.paths.shm import gather
from streamq.paths.steps import Steps, together
from streamq.protocol import messages as p
from streamq.sizes import round_up
from streamq.threads import thread_pool
from streamq.units.format import ALIGN, UnitView
from streamq.units.private_memory import HostPool
from streamq.units.values import ValueCodec

_ELEMENT_BYTES_MAX = 16
_MANY_PIECES = 128
_VIEWS = (Choice("view", "copy=False", 0),)


def _tensor_on(block: torch.Tensor, at: int, nbytes: int, dtype: torch.dtype) -> torch.Tensor:
    return block[at : at + nbytes].view(dtype)


class HbmOutOfReach(PathError):
    """Ask for the batch again, and the engine will demote its units to DRAM first."""


def _arrange(columns: dict[str, Values | Tensors]) -> tuple[list[Copy], int]:
    """Give each tensor column its place: all the values, each aligned, and then all the tables."""
    copies: list[Copy] = []
    tables, end = bytearray(), 0
    tensors = [column for column in columns.values() if isinstance(column, Tensors)]
    for column in tensors:
        column.at = end = round_up(end, ALIGN)
        for source, offset, nbytes in column.spans:
            copies.append((source, offset, end, nbytes))
            end += nbytes
    start = round_up(end, ALIGN)
    for column in tensors:
        column.tables_at = start + len(tables)
        tables += column.tables
        tables += bytes(-len(tables) % 8)
    if tables:
        copies.append((Source("dram", memoryview(tables)), 0, start, len(tables)))
        end = start + len(tables)
    return copies, end


def _split_repeats(copies: list[Copy], shared: set[int]) -> tuple[list[Copy], list[Range]]:
    """Keep the first copy of each shared value. The others become copies within the target."""
    kept, repeats, first = list[Copy](), list[Range](), dict[tuple[int, int, int], int]()
    for copy in copies:
        source, offset, at, nbytes = copy
        worth_it = id(source) in shared and nbytes > _ELEMENT_BYTES_MAX
        if worth_it and (landed := first.setdefault((id(source), offset, nbytes), at)) != at:
            repeats.append((landed, at, nbytes))
        else:
            kept.append(copy)
    return kept, repeats


def _repeat(ranges: list[Range], target: Target, card: Device | None, lanes: Lanes) -> Steps[None]:
    if card is None:
        source = Source("dram", target.memory)
        gather([(source, *item) for item in ranges], target.memory)
    else:
        with lanes.use(card) as lane:
            lane.scatter(tensor_of(target), tensor_of(target), ranges)
            yield from lane.draining()


class Reader:
    """What a client's gets and consumers share. Any thread may use it."""

    def __init__(self, router: Router, codec: ValueCodec) -> None:
        self.router = router
        self.codec = codec
        self.pool = HostPool()
        self.threads = thread_pool("get", None)
        self.closing: Future[None] = Future()  # once it is done, the gets in those threads are cancelled
        self.bulk = BulkPool(router.fabric.kind if router.fabric else "")

    def land(
        self,
        hold: Hold,
        plan: p.Plan,
        slot: Slot | None,
        copy: bool,
        layouts: Mapping[str, Layout] | None = None,
        wanted: Sequence[Field] | None = None,
        grants: Grants | None = None,
        alone: bool = True,
    ) -> Steps[Contents]:
        """`hold` pins the plan's units, and ends when they are no longer needed. `alone` is as for `Router.move`."""
        link = hold.link
        plan, spilled = read_spilled(plan, self.pool) if p.OnDisk in map(type, plan.units) else (plan, {})
        if not copy and not plan.holders and link.attached:
            opened = _open(plan, link.arena.protected, spilled)
            for _, source in opened:
                hold.until_collected(source.memory)
            units = Units(opened.copy, Heads.of(plan, link.arena.writable)).opened()
            return _reported(hold, (yield from _PlanLanding(self, link, plan, units, layouts, wanted).view()))
        try:
            near: Callable[[], list[Opened]] = list
            if link.attached:
                pinnable = link.arena if slot is not None and slot.card else None
                near = partial(_open, plan, link.arena.writable, spilled, pinnable)
            if not plan.holders:
                units = Units(near, Heads.of(plan, link.arena.writable) if link.attached else None, not layouts)
                landing = _PlanLanding(self, link, plan, units, layouts, wanted, alone)
                return _reported(hold, (yield from landing.copy(slot)))
            with open_excerpts(self.bulk, link.welcome.network, plan, grants or {}) as far:
                landing = _PlanLanding(self, link, plan, Units(lambda: near() + far), layouts, wanted, alone, far)
                return _reported(hold, (yield from landing.copy(slot)))
        finally:
            hold.end()

    def land_beside_others(self, hold: Hold, plan: p.Plan, slot: Slot | None, **options: Any) -> Steps[Contents]:
        """For a thread that has other batches in flight, and so must not wait for a disk or another node."""
        if plan.holders or p.OnDisk in map(type, plan.units):
            return self.router.aside(self.land(hold, plan, slot, **options))
        return self.land(hold, plan, slot, alone=False, **options)


@dataclass(eq=False, slots=True)
class _PlanLanding:
    """The landing of one plan, whose units have been found."""

    reader: Reader
    link: Link
    plan: p.Plan
    units: Units
    layouts: Mapping[str, Layout] | None
    wanted: Sequence[Field] | None
    alone: bool = True
    far: Sequence[Opened] = ()  # the units that are on other nodes

    def view(self) -> Steps[Contents]:
        columns, indexes = self._columns()
        if self._has_leaves(columns):
            leaves = LeafLanding(self.reader.pool, partial(self._move, None))
            yield from leaves.widen_views(columns.values())
            yield from leaves.land_values(columns.values())
        return Contents(self.plan, columns, indexes, self.reader.codec, None, _VIEWS)

    def copy(self, slot: Slot | None) -> Steps[Contents]:
        reader, plan = self.reader, self.plan
        card, lanes = None if slot is None else slot.card, reader.router.lanes
        with CollectorPaused() if len(plan.pieces) >= _MANY_PIECES else nullcontext():
            columns, indexes = self._columns()
            copies, nbytes = _arrange(columns)
        if slot is not None and card is not None:
            yield from slot.await_fence()
        target = Target(CPU, reader.pool.take(nbytes)) if slot is None else slot.claim(nbytes, plan.keys, lanes)
        repeats: list[Range] = []
        if plan.shared:
            copies, repeats = _split_repeats(copies, {id(self.units.opened()[index][1]) for index in plan.shared})
        if repeats:  # a path that has the target to itself may copy across the gaps, and nothing would be saved
            target = target._replace(exclusive=False)
        move = partial(self._move, card)
        if self._has_leaves(columns):
            leaves = LeafLanding(reader.pool, move)
            paths = yield from leaves.move(copies, target)
            paths = _merged(*paths, *(yield from leaves.land_values(columns.values())))
        else:
            paths = yield from move(copies, target)
        if repeats:
            yield from _repeat(repeats, target, card, lanes)
        for column in columns.values():
            if isinstance(column, Tensors):
                column.spans.clear()
        tensor_at = partial(tensor_in, target.memory) if target.tensor is None else partial(_tensor_on, target.tensor)
        return Contents(plan, columns, indexes, reader.codec, tensor_at, paths)

    def _columns(self) -> tuple[dict[str, Values | Tensors], dict[str, list[int]]]:
        plan = self.plan
        columns, indexes = read_columns(plan, self.units)
        try:
            columns = columns if self.wanted is None else select(columns, self.wanted, plan.keys)
        except (KeyError, IndexError, TypeError) as error:
            raise ProtocolError(f"malformed unit: a value names a leaf that its row lacks ({error})") from error
        if self.layouts:
            lay_out(plan, columns, self.layouts, indexes)
        if plan.ranged:
            read_blocks(columns.values())
        return columns, indexes

    def _has_leaves(self, columns: dict[str, Values | Tensors]) -> bool:
        """Arrays that were cut land as leaves do, however small."""
        return self.units.any_leaves or (bool(self.layouts) and CutArrays in map(type, columns.values()))

    def _move(self, card: Device | None, copies: list[Copy], target: Target) -> Steps[tuple[Choice, ...]]:
        if not copies:
            return ()
        if self.plan.pools and card:
            copies = _split_tails(self.plan, self.units, copies, self.link)
        if (self.plan.pools and card) or 0 < len(self.far) < len(self.units):
            return (yield from self._move_mixed(copies, target, card and card.identity))
        nbytes = copies[-1][2] + copies[-1][3] if target.exclusive else sum([copy[3] for copy in copies])
        route = Route("dram", target.device, nbytes, "host" if self.link.attached and not self.far else "network")
        return ((yield from self.reader.router.move(route, copies, target, self.alone)),)

    def _move_mixed(self, copies: list[Copy], target: Target, card: object) -> Steps[tuple[Choice, ...]]:
        far, alone = {id(source) for _, source in self.far}, self.alone
        routes: dict[tuple[str, str], list[Copy]] = {}
        for copy in copies:
            pool = copy[0].pool
            distance = "network" if id(copy[0]) in far else "card" if pool and pool.card == card else "host"
            routes.setdefault((copy[0].tier, distance), []).append(copy)
        if len(routes) > 1:
            target, alone = target._replace(exclusive=False), False

        def move(tier: str, distance: str, some: list[Copy]) -> Steps[Choice]:
            route = Route(tier, target.device, sum(copy[3] for copy in some), distance)
            try:
                return (yield from self.reader.router.move(route, some, target, alone))
            except PathError as error:
                raise HbmOutOfReach(str(error)) if tier == "hbm" else error from None

        return tuple((yield from together([move(*kind, routes[kind]) for kind in sorted(routes, reverse=True)])))


def _merged(*choices: Choice) -> tuple[Choice, ...]:
    """One for each path and reason."""
    nbytes = Counter[tuple[str, str]]()
    for choice in choices:
        nbytes[choice.path, choice.reason] += choice.nbytes
    return tuple(Choice(*key, total) for key, total in nbytes.items())


def _reported(hold: Hold, contents: Contents) -> Contents:
    """The engine learns which paths were used from the message that ends the hold."""
    if isinstance(hold.farewell, p.Release):
        hold.farewell.paths = tuple([(choice.path, choice.nbytes) for choice in contents.paths])
    return contents


def _open(
    plan: p.Plan, memory: memoryview, spilled: dict[int, Source], pinnable: ArenaMapping | None = None
) -> list[Opened]:
    sources = [
        Source("dram", memory[unit.offset : unit.offset + unit.nbytes], pinnable.pages(unit) if pinnable else None)
        if isinstance(unit, p.InArena)
        else spilled[index]
        for index, unit in enumerate(plan.units)
        if not isinstance(unit, p.AtNode)
    ]
    tails = [unit.tail.nbytes if isinstance(unit, p.InArena) and unit.tail else 0 for unit in plan.units]
    return [(UnitView(source.memory, tail), source) for source, tail in zip(sources, tails, strict=False)]


def _split_tails(plan: p.Plan, units: list[Opened], copies: list[Copy], link: Link) -> list[Copy]:
    """An offset past the end of a unit's head is in its tail."""

    def ask(pool: str, name: str, ranges: list[tuple[int, int]]) -> None:
        link.send(p.SendRanges(pool, name, ranges))

    pools = {o.pool: Pool(o.pool, o.card, o.nbytes, o.handle, partial(ask, o.pool)) for o in plan.pools}
    tails = {
        id(head): (Source("hbm", NO_MEMORY, pool=pools[unit.tail.pool]), unit.tail.offset - unit.nbytes)
        for unit, (_, head) in zip(plan.units, units, strict=False)
        if isinstance(unit, p.InArena) and unit.tail is not None
    }
    return [
        (source, offset, at, nbytes)
        if offset < len(source.memory)
        else (tails[id(source)][0], offset + tails[id(source)][1], at, nbytes)
        for source, offset, at, nbytes in copies
    ]
