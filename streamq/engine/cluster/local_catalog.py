"""The catalog, as the node in its own process sees it. The hub asks it the same things on the stores' behalf."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Iterator
from itertools import chain, zip_longest

from streamq.engine.catalog import abandoned, inputs, stalls
from streamq.engine.catalog.catalog import Catalog
from streamq.engine.catalog.tasks.task import Task
from streamq.engine.catalog.unit import Unit
from streamq.engine.cluster.roster import Member, Roster
from streamq.protocol.cluster import CATALOG_NODE
from streamq.protocol.messages import Commit, Reserve
from streamq.units.place import Place


class LocalCatalog:
    def __init__(
        self,
        catalog: Catalog,
        submit: Callable[[inputs.Input], None],
        roster: Roster,
        journal_synced: Callable[[], Awaitable[None]],
    ) -> None:
        self._catalog = catalog
        self._submit = submit
        self._roster = roster
        self._journal_synced = journal_synced
        self.uses = 0

    @property
    def strain(self) -> str | None:
        return self._catalog.strain

    def create(self, member: Member, peers: list[int], commits: list[Commit]) -> list[int]:
        """Apply those of a store's commits that only create samples. Returns the indexes of the others."""
        units = [self._roster.admit(member.number, c.unit_id, len(c.keys), c.nbytes) for c in commits]
        self._submit(request := inputs.Create(commits[0].stream, peers, commits, units))
        for index in request.left:
            member.units.pop(units[index].id, None)
        return request.left

    def known(self, request: Reserve) -> int:
        return self._catalog.known(request)

    def holders(self) -> str:
        return stalls.holders(self._catalog.streams.values())

    def deadlock(self, completions_blocked: bool, *, shed: bool = True) -> str | None:
        """With `shed`, stragglers and abandoned episodes are dropped first, which may be enough."""
        streams = self._catalog.streams
        tables = (streams[name].table for name in self._catalog.retaining)
        if any(t.recent or t.awaits_recorder for t in tables):  # those will be recorded, or give way
            return None
        if not any(task.starved() for task in self._catalog.seats.tasks()):
            return None
        stuck = stalls.deadlock(streams.values(), completions_blocked)
        if stuck and shed and (before := self._sheddable()):
            self._submit(inputs.Shed())
            if self._sheddable() < before:
                return None
        return stuck

    def give_way(self) -> bool:
        """Free some samples that are there only to be looked at. Returns whether there were any."""
        if not self._catalog.retaining:
            return False
        self._submit(request := inputs.GiveWay())
        return request.gave

    def progress(self) -> object:
        tasks = self._catalog.seats.tasks()
        return [(task, len(task.backlog.ready), task.backlog.leased, task.ledger.acked) for task in tasks]

    def upcoming(self, *, open_only: bool) -> Iterable[tuple[int, int, int]]:
        return ((unit.id, row, count) for unit, row, count in self.upcoming_units(open_only=open_only))

    def upcoming_units(self, *, open_only: bool) -> Iterable[tuple[Unit, int, int]]:
        """What tasks will read, the soonest first: a unit, a row and a count. Tasks are taken to advance alike."""
        tasks = self._catalog.seats.tasks() if open_only else self._tasks()
        queues = [task.backlog.upcoming() for task in tasks if task.backlog.ready.count]
        seen: set[tuple[Unit, int, int] | None] = {None}
        for run in chain.from_iterable(zip_longest(*queues)):
            if run not in seen:
                seen.add(run)
                yield run

    def lost(self, id: int, rows: list[int] | None = None) -> None:
        self._roster.damage(self._roster.members[CATALOG_NODE], id, rows)

    def moved(self, id: int, place: Place) -> None:
        self._roster.moved(self._roster.members[CATALOG_NODE], id, place)

    async def synced(self) -> None:
        await self._journal_synced()

    def _sheddable(self) -> int:
        """Samples that are unlikely ever to be used, and that a full engine may drop."""
        episodes = sum(len(abandoned.episodes(stream)) for stream in self._catalog.streams.values())
        return episodes + sum(task.backlog.stragglers() for task in self._tasks())

    def _tasks(self) -> Iterator[Task]:
        return (task for stream in self._catalog.streams.values() for task in stream.tasks.values())
