"""Stores come and go while a real catalog takes their puts, and at the end both sides must agree on who has what.

An item is an action, a store and a number. The stores are models that keep only ids, and hear the catalog when the
script says so. A unit must outlive everything but the death or damage of its last copy, and no store may keep one that
was freed.
"""

import asyncio
import contextlib
import itertools
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Literal, cast
from unittest import mock

import anyio
import msgspec

from fuzz.mutating import MALFORMED
from fuzz.targets.control import commit
from fuzz.targets.engines import Client, engine_here, scratch
from streamq.engine.cluster.listener import AcceptedTunnel
from streamq.engine.cluster.stores import StoreLink, Stores
from streamq.engine.engine import Engine
from streamq.engine.slices import SLICE, Work
from streamq.errors import PathError, StreamqError
from streamq.protocol import cluster as m
from streamq.protocol import messages as p

Action = Literal[
    "join", "put", "copy", "delete", "hear", "cut", "forsake", "echo", "kill", "damage", "drain", "work", "wait"
]
Step = tuple[Action, int, int]
_STORES, _KEYS, _STEPS_MAX, _TURNS = 3, 4, 64, 12
_HASTY = 12  # a step with this number or more is followed by the next after one turn
_numbers = itertools.count(1)


def seeds() -> Iterator[bytes]:
    start = "join 0, hear 0, join 1, hear 1, put 0 0, put 0 1, put 1 2"
    for script in (
        "cut 0, delete 0 0, put 1 1, join 0, hear 0, put 0 3",
        "forsake 0, delete 0 1, join 0, echo 0, forsake 0, wait 0, join 0, hear 0",
        "copy 0 1, hear 1, cut 1, copy 0 2, kill 0, wait 0, join 1, delete 0 0, cut 1",
        "copy 1 0, forsake 0, damage 1 0, kill 1, join 1, join 2, hear 2, copy 2 0",
        "drain 0, put 0 3, hear 1, cut 0, hear 1, join 0, hear 0, drain 0, hear 1, delete 0 2, hear 0",
        "cut 0 12, join 0 12, hear 0 12, delete 0 12, put 0 15, cut 0 12, copy 1 12, join 0 12, hear 0 12",
        "work 0, put 0 3, drain 0 1, hear 1, hear 1, hear 1, hear 0, wait 0, hear 1, hear 1, hear 0",
    ):
        steps = [[*step.split(), "0"][:3] for step in f"{start}, {script}".split(", ")]
        yield msgspec.msgpack.encode([(action, int(store), int(number)) for action, store, number in steps])


def run(data: bytes) -> bool:
    try:
        script = msgspec.msgpack.decode(data, type=list[Step])
    except MALFORMED:
        return False
    with (
        scratch() as directory,
        mock.patch.multiple("streamq.engine.cluster.drain", _REST_S=0, _PATIENCE_S=0),  # so that steps take no time
        mock.patch("streamq.engine.cluster.stores._DRAIN_WATCH_S", 0),
        mock.patch("streamq.engine.slices.SLICE", 1 if len(script) % 2 else SLICE),  # joins and leaves take turns
    ):
        anyio.run(partial(_play, script[:_STEPS_MAX], directory))
    return True


class _Wire:
    """The catalog's end of a store's connection."""

    def __init__(self, stores: Stores, ip: str) -> None:
        self.ip = ip
        self.unheard: list[p.Message] = []
        self.link = StoreLink(stores, cast(AcceptedTunnel, self))
        self.link.receive(p.greeting())

    def send(self, message: p.Message) -> None:
        self.unheard.append(message)

    def hang_up(self) -> None:
        self.link.close()


class _Store:
    """One process. It has no address: the catalog's own node never fetches from it."""

    def __init__(self, stores: Stores, name: str) -> None:
        self.units: set[int] = set()
        self.number: int | None = None  # while it is joined
        self.wire: _Wire | None = None
        self.name, self.process = name, str(next(_numbers))
        self.joins: list[m.Join] = []
        self._stores = stores
        self._catalog = ""

    def say(self, message: p.Message, wire: _Wire | None = None) -> None:
        if (wire := wire or self.wire) is not None:
            with self._stores.node.turn:
                wire.link.receive(p.frame(message))

    def join(self) -> None:
        self.wire, self.number = _Wire(self._stores, self.name), None
        bulk, units = m.BulkAddress(self.name, 0, b"key"), sorted(self.units)
        report = m.Report(1 << 20, 0, self._stores.node.stats())
        join = m.Join(self.name, bulk, report, None, None, self.process, next(_numbers), self._catalog, units)
        self.joins.append(join)
        self.say(join)

    def put(self, key: str) -> None:
        if self.number is not None:
            self.units.add(id := self.number << 40 | next(_numbers))
            self.say(m.Up(1, commit([key], unit_id=id)))

    def hear(self, others: list["_Store"]) -> None:
        while self.wire is not None and self.wire.unheard:
            message = self.wire.unheard.pop(0)
            if isinstance(message, m.Joined):
                self.number, self._catalog = message.number, message.catalog
            elif isinstance(message, m.Forget):
                self.units.difference_update(message.units)
            elif isinstance(message, m.Probe):
                self.say(p.Reply(message.id))
            elif isinstance(message, m.Farewell):
                assert message.leftovers is None
                self.units.clear()
            elif isinstance(message, m.Fetch):
                ids = {unit.id for unit in message.units}
                if any(other.number == message.holder.node and ids <= other.units for other in others):
                    self.units |= ids
                    self.say(p.Reply(message.id))
                else:
                    self.say(p.Failure.of(message.id, PathError("its holder has gone")))


class _Cluster:
    def __init__(self, engine: Engine, directory: Path) -> None:
        parts, network = engine.services, p.Network("", "", "", "", 0, b"", 10.0)
        self._engine, self._roster, self._client = engine, parts.roster, Client(engine, directory)
        self._hub = Stores(
            parts.node, parts.upstream, parts.roster, parts.replication, parts.drains, engine.open_session, network, ""
        )
        self._stores = [_Store(self._hub, f"store{index}") for index in range(_STORES)]
        self._doomed: set[int] = set()  # units that have had a copy destroyed
        self._busy = False
        engine.node.turn.steps.append(self._hub.flush)
        self._roster.members[m.CATALOG_NODE].draining = True  # so that nothing is sent to it
        self._client.say(p.Attach(1, "s", keep=True))

    def act(self, action: Action, index: int, number: int) -> None:
        store, key = self._stores[index % _STORES], f"k{number % _KEYS}"
        if action == "join":
            store.join()
        elif action == "put":
            store.put(key)
        elif action == "copy":
            self._engine.node.tasks.start_soon(self._copy, store.number, self._stores[number % _STORES].number)
        elif action == "delete":
            self._client.say(p.Delete(2, "s", [key]))
        elif action == "hear":
            store.hear(self._stores)
        elif action in ("cut", "forsake", "kill"):
            if action != "forsake" and store.wire is not None:  # else the catalog does not notice
                store.wire.hang_up()
            store.wire = store.number = None
            if action == "kill":
                self._doomed |= store.units
                self._stores[index % _STORES] = _Store(self._hub, store.name)
        elif action == "echo" and len(store.joins) > 1:  # one that was held up on its way
            store.say(store.joins[number % (len(store.joins) - 1)], _Wire(self._hub, store.name))
        elif action == "damage" and store.units:
            store.units.remove(id := sorted(store.units)[number % len(store.units)])
            self._doomed.add(id)
            store.say(m.Damaged(id, None))
        elif action == "drain":
            store.say(m.Drain(then_leave=bool(number % 2)))
        elif action == "work":  # the stream's requests are held until the next wait
            self._busy = True
            self._engine.catalog.chores.add("s", self._chore())
        elif action == "wait":
            self._busy = False
            self._roster.uptime.paused_s -= 60
            self._engine.tick()

    async def check(self) -> None:
        for action in ("join", "hear", "wait", "hear"):
            for index in range(_STORES):
                self.act(action, index, 0)
                await _turns()
        roster, units = self._roster, self._engine.catalog.streams["s"].table.units
        for store in self._stores:
            assert store.number is not None
            assert store.units == roster.members[store.number].units.keys(), "they disagree on what a store has"
            assert store.units == {unit.id for unit in units if store.number in unit.nodes}, "a freed unit is kept"
        assert {unit.id for unit in units if not unit.nodes} <= self._doomed, "a unit is lost for no reason"
        assert not roster.absences.awaited and roster.absences.missed.keys() <= {unit.id for unit in units}

    def _chore(self) -> Work[None]:
        while self._busy:
            yield SLICE

    async def _copy(self, source: int | None, target: int | None) -> None:
        """As for a replica."""
        replication, member = self._engine.services.replication, self._roster.members.get(source or -1)
        if member is not None and target is not None:
            units = [u for u in member.units.values() if u.live and len(u.nodes) == 1 and u not in replication.moving]
            with replication.busy(units), contextlib.suppress(StreamqError):
                await replication.copy([unit for unit in units if target not in unit.nodes], target, 1.0)


async def _turns(count: int = 4 * _TURNS) -> None:
    for _ in range(count):
        await asyncio.sleep(0)


async def _play(script: list[Step], directory: Path) -> None:
    async with engine_here(rejoin_timeout_s=30.0) as engine:
        cluster = _Cluster(engine, directory)
        for step in script:
            cluster.act(*step)
            await _turns(1 if step[2] >= _HASTY else _TURNS)
            engine.catalog.validate()
        await cluster.check()
