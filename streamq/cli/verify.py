"""The doctor's proof: known bytes make a trip over each path, through a real engine, and are compared."""

from __future__ import annotations

import contextlib
import itertools
import multiprocessing
import zlib
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import click
import torch
from anyio.from_thread import start_blocking_portal

import streamq
from streamq.client.connection.embedded import embedded_engine
from streamq.config.options import EngineOptions
from streamq.config.sources import configure
from streamq.devices import Device, open_device
from streamq.errors import PathError, StreamqError
from streamq.paths.driver import Route
from streamq.paths.router import Router, plugins
from streamq.sizes import KiB, MiB

_SAMPLES, _BATCH_SIZE = 16, 4
_PATIENCE_S = 120.0


class Trip(NamedTuple):
    name: str
    path: str  # that must deliver the batches
    source: str
    target: str
    sample_bytes: int = 512 * KiB
    hbm: bool = False  # the samples stay on the card of another process

    def __str__(self) -> str:
        return f"{self.name:<14} {self.source}{' of another process' if self.hbm else ''} to {self.target}"


def verify_engine() -> int:
    """Start an engine with the budget that a job here would have, and move samples through it. Returns that budget."""
    try:
        with (configuration := configure()).blamed():
            options = EngineOptions.parse(memory=configuration.values.get("memory"))
        with _verifier(options) as verifier:
            passed, why = verifier.run(Trip("shm", "shm", "cpu", "cpu", KiB))
    except (StreamqError, OSError) as error:
        raise click.ClickException(f"streamq does not work here, as no engine starts: {error}") from error
    if not passed:
        raise click.ClickException(f"streamq does not work here, as samples do not pass through its engine: {why}")
    return options.memory_bytes


@contextlib.contextmanager
def _verifier(options: EngineOptions) -> Iterator[_Verifier]:
    """Not by `streamq.start`, which would take a site's address and directories from the engine that is using them."""
    with (
        start_blocking_portal() as portal,
        portal.wrap_async_context_manager(embedded_engine(options)) as started,
        _Verifier(started.address) as verifier,
    ):
        yield verifier


def verify_paths(cards: Sequence[Device]) -> bool:
    """Each trip is named before it starts, so that one which hangs or crashes a runtime can be told."""
    click.echo("\nMoving checked data")
    outcomes = []
    with _verifier(EngineOptions.parse(memory="256MiB")) as verifier:
        for trip in _trips(cards):
            click.echo(f"  {trip}: ", nl=False)
            passed, remark = verifier.run(trip)
            click.echo(", ".join(filter(None, ["ok" if passed else "FAILED", remark])))
            outcomes.append(passed)
    click.echo(f"\n{sum(outcomes)} of {len(outcomes)} checks passed.")
    return all(outcomes)


def _trips(cards: Sequence[Device]) -> Iterator[Trip]:
    """The first card is the producer's."""
    yield Trip("shm", "shm", "cpu", "cpu")
    for card in map(str, cards):
        yield Trip("h2d", "h2d", "cpu", card)
        yield Trip("h2d, small", "h2d", "cpu", card, KiB)
        yield Trip("d2h", "shm", card, "cpu")
        yield Trip("d2h, small", "shm", card, "cpu", KiB)
    if cards:
        owner = str(cards[0])
        yield Trip("demotion", "shm", owner, "cpu", hbm=True)
        yield from (Trip("ipc", "ipc", owner, str(card), hbm=True) for card in cards)
        yield from (Trip("collective", "collective", owner, str(card), hbm=True) for card in cards[1:])
    yield from _plugin_trips(["cpu", *map(str, cards[:1])])


def _plugin_trips(targets: Sequence[str]) -> Iterator[Trip]:
    routes = [("dram", "cpu", target) for target in targets] + [("hbm", card, card) for card in targets[1:]]
    for name, (tier, source, target) in itertools.product(plugins(), routes):
        with contextlib.suppress(PathError), contextlib.closing(Router([name])) as router:
            route = Route(tier, torch.device(target), 2 * MiB, "card" if tier == "hbm" else "host")
            if router.offer(name, route).cost_s is not None:
                yield Trip(name, name, source, target, hbm=tier == "hbm")


def _sample(key: str, nbytes: int) -> dict[str, torch.Tensor]:
    generator = torch.Generator().manual_seed(seed := zlib.crc32(key.encode()))
    tokens = torch.randint(1 << 62, (nbytes // 8 + seed % 7,), generator=generator)
    return {"tokens": tokens, "reward": torch.rand((), generator=generator)}


def _keys(stream: str) -> list[str]:
    return [f"{stream}/{row}" for row in range(_SAMPLES)]


def _write(sq: streamq.sync.Client, name: str, trip: Trip) -> None:
    stream, samples = sq.stream(name), [_sample(key, trip.sample_bytes) for key in _keys(name)]
    columns = {field: [sample[field].to(trip.source) for sample in samples] for field in samples[0]}
    stream.put_many(_keys(name), columns)
    stream.finish()


def _own_hbm(address: str, orders: Connection) -> None:
    with streamq.sync.connect(address, hbm="64MiB") as sq, contextlib.suppress(EOFError):
        while True:
            name, trip = orders.recv()
            try:
                open_device(trip.source).bind()
                _write(sq, name, trip)
                orders.send(None)
            except (StreamqError, RuntimeError) as error:
                orders.send(f"the producer failed: {error}")


class _Verifier(contextlib.ExitStack):
    def __init__(self, address: str) -> None:
        super().__init__()
        self._address = address
        self._names = map("trip-{}".format, itertools.count())
        self._owner: Connection | None = None

    def run(self, trip: Trip) -> tuple[bool, str]:
        """Whether the bytes arrived intact by the trip's path, and how or why not."""
        name, paths = next(self._names), [trip.path, *(["h2d"] if trip.hbm else [])]  # offsets come from the host
        try:
            with streamq.sync.connect(self._address, paths=paths) as sq:
                self._write_in_owner(name, trip) if trip.hbm else _write(sq, name, trip)
                return True, _read(sq, name, trip)
        except (StreamqError, RuntimeError) as error:
            return False, str(error)

    def _write_in_owner(self, name: str, trip: Trip) -> None:
        self._owner = self._owner or self._start_owner()
        try:
            self._owner.send((name, trip))
            failure = self._owner.recv() if self._owner.poll(_PATIENCE_S) else "the producer does not answer"
        except (EOFError, OSError):
            failure = "the producer's process has died"
        if failure is not None:
            self._owner = None
            raise PathError(failure)

    def _start_owner(self) -> Connection:
        ours, theirs = multiprocessing.Pipe()
        process = multiprocessing.get_context("spawn").Process(target=_own_hbm, args=(self._address, theirs))
        with theirs:
            process.start()
        self.callback(process.kill)
        self.callback(process.join, _PATIENCE_S / 10)
        return self.enter_context(ours)


def _read(sq: streamq.sync.Client, name: str, trip: Trip) -> str:
    """Batches are cloned where they land and compared only at the end, so a slot that is rewritten early shows."""
    landed: dict[str, Any] = {}
    how = ""
    options: Any = {"batch_size": _BATCH_SIZE, "device": trip.target, "timeout": _PATIENCE_S}
    with sq.stream(name).consume(["tokens", "reward"], **options) as batches:
        for batch in batches:
            reasons = {choice.path: choice.reason for choice in batch.paths}
            if trip.path not in reasons:
                raise PathError(f"it fell back to {batch.paths[0].path}: {batch.paths[0].reason}")
            how = reasons[trip.path].partition("; ")[2]
            for row, key in enumerate(batch.keys):
                landed[key] = {field: batch[field][row].clone() for field in batch.fields}
    for key in _keys(name):
        for field, expected in _sample(key, trip.sample_bytes).items():
            if key not in landed or not torch.equal(landed[key][field].cpu(), expected):
                raise PathError(f"WRONG BYTES in field {field!r} of sample {key!r}")
    return how
