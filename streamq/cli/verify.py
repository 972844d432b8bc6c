"""The doctor's proof: trials through a real engine, each in processes of its own and with a deadline."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import secrets
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

import click
import torch
from anyio.from_thread import start_blocking_portal

from streamq.cli import trials
from streamq.cli.trials import Place, Trip
from streamq.client.connection.embedded import embedded_engine
from streamq.config.options import EngineOptions, Started
from streamq.config.sources import configure
from streamq.deadlines import Deadline
from streamq.devices import Device, verified
from streamq.errors import PathError, StreamqError
from streamq.paths.driver import Route
from streamq.paths.router import Router, plugins
from streamq.sizes import KiB, MiB

Role = tuple[Any, ...]  # a function of `trials`, and its arguments after the place


class Check(NamedTuple):
    name: str
    subject: str
    roles: list[Role]  # one process for each


def verify_engine() -> int:
    """Start an engine with the budget that a job here would have, and move samples through it. Returns that budget."""
    try:
        with (configuration := configure()).blamed():
            options = EngineOptions.parse(memory=configuration.values.get("memory"))
        with _engine(options) as started:
            try:
                trials.travel(Place(started.address, "trial", {}), Trip("shm", "cpu", "cpu", KiB))
            except (StreamqError, RuntimeError) as error:
                why = f"streamq does not work here, as samples do not pass through its engine: {error}"
                raise click.ClickException(why) from error
    except (StreamqError, OSError) as error:
        raise click.ClickException(f"streamq does not work here, as no engine starts: {error}") from error
    return options.memory_bytes


@contextlib.contextmanager
def _engine(options: EngineOptions) -> Iterator[Started]:
    """Not by `streamq.start`, which would take a site's address and directories from the engine that is using them."""
    with start_blocking_portal() as portal, portal.wrap_async_context_manager(embedded_engine(options)) as started:
        yield started


def verify_paths(cards: Sequence[Device], fabric: str | None, deadline_s: float, say: Callable[..., None]) -> bool:
    say("\nMoving checked data")
    outcomes: list[tuple[str, bool]] = []

    def run(checks: Iterator[Check], address: str, **options: Any) -> None:
        for check in checks:
            say(f"  {check.name:<14} {check.subject}: ", nl=False)
            passed, remark = _run(check.roles, Place(address, f"trial-{len(outcomes)}", options), deadline_s)
            say(", ".join(filter(None, ["ok" if passed else "FAILED", " ".join(remark.split())])))
            outcomes.append((check.name, passed))

    with _engine(EngineOptions.parse(memory="512MiB")) as started:
        run(_checks(cards), started.address)
        run(_plugin_checks(cards, say), started.address)
    if fabric is not None:
        network = {"token": secrets.token_hex(16), "fabric": fabric}
        with _engine(EngineOptions.parse(memory="256MiB", listen="tcp://127.0.0.1:0", **network)) as started:
            target = str(cards[-1]) if cards else "cpu"
            trips = [Trip("fabric", "cpu", target), *(Trip("fabric", str(c), target, hbm=True) for c in cards[:1])]
            run((_trip("fabric", trip) for trip in trips), started.address, **network)
    say(f"\n{sum(passed for _, passed in outcomes)} of {len(outcomes)} checks passed.")
    links = [passed for name, passed in outcomes if name == "collective"]
    if links and not (vendor := cards[0].vendor).aborts_transfers:
        verified.note(vendor, all(links))
        say(f"The collective path is now {'on' if all(links) else 'off'} for this user, host and set of versions.")
    return all(passed for _, passed in outcomes)


def _trip(name: str, trip: Trip) -> Check:
    subject = f"{trip.source}{' of another process' if trip.hbm else ''} to {trip.target}"
    return Check(name, subject, [(trials.travel, trip), *([(trials.own_hbm, trip)] if trip.hbm else [])])


def _checks(devices: Sequence[Device]) -> Iterator[Check]:
    """The first card is the producer's."""
    cards = list(map(str, devices))
    yield _trip("shm", Trip("shm", "cpu", "cpu"))
    for card in cards:
        yield _trip("h2d", Trip("h2d", "cpu", card))
        yield _trip("h2d, small", Trip("h2d", "cpu", card, KiB))
        yield _trip("d2h", Trip("shm", card, "cpu"))
        yield _trip("d2h, small", Trip("shm", card, "cpu", KiB))
    for owner in cards[:1]:
        yield _trip("demotion", Trip("shm", owner, "cpu", hbm=True))
        yield from (_trip("ipc", Trip("ipc", owner, card, hbm=True)) for card in cards)
        for card in cards[1:] if devices[0].vendor.backend_obstacle() is None else ():
            yield _trip("collective", Trip("collective", owner, card, hbm=True))
            roles = [(trials.cross, owner, card), (trials.cross, card, owner)]
            yield Check("collective", f"{owner} and {card} to each other at once", roles)
        yield Check("nested", f"a jagged tensor on {owner}", [(trials.nest, owner)])
        yield Check("speed", f"batches in a row to {owner}", [(trials.time_batches, owner)])
        if devices[0].vendor.has_task_queue:
            yield Check("format", f"a put of FRACTAL_NZ from {owner}", [(trials.refuse_private_format, owner)])
            yield Check("failure", f"an op that fails to launch on {owner}", [(trials.fail_an_op, owner)])


def _plugin_checks(devices: Sequence[Device], say: Callable[..., None]) -> Iterator[Check]:
    """One for each route that a plug-in offers to serve. Of one that serves none, it says why."""
    cards = list(map(str, devices))
    targets = ["cpu", *cards[:1]]
    routes = [("dram", "cpu", target) for target in targets] + [("hbm", card, card) for card in cards[:1]]
    for name in plugins():
        refusals = []
        try:
            with contextlib.closing(Router([name])) as router:
                for tier, source, target in routes:
                    route = Route(tier, torch.device(target), 2 * MiB, "card" if tier == "hbm" else "host")
                    if (offer := router.offer(name, route)).cost_s is None:
                        refusals.append(offer.reason)
                    else:
                        yield _trip(name, Trip(name, source, target, hbm=tier == "hbm"))
        except PathError:
            say(f"  {name:<14} not checked, since it cannot be loaded")
        if len(refusals) == len(routes):
            say(f"  {name:<14} not checked, since it offers no route here ({'; '.join(dict.fromkeys(refusals))})")


def _run(roles: list[Role], place: Place, deadline_s: float) -> tuple[bool, str]:
    """Whether every role passed, and the first one's remark or the first failure."""
    context = multiprocessing.get_context("forkserver")  # it imports torch once, and opens no card
    context.set_forkserver_preload([__name__])
    with contextlib.ExitStack() as children:
        running: list[Any] = []
        for role in roles:
            ours, theirs = context.Pipe()
            process = context.Process(target=_play, args=(theirs, place, *role), daemon=True)
            with theirs:
                process.start()
            children.callback(process.join, 1)
            children.callback(process.kill)
            running.append(children.enter_context(ours))
        deadline, remarks, met = Deadline(deadline_s), dict.fromkeys(running, ""), list[Any]()
        while running:
            if len(met) == len(running):
                while met:
                    met.pop().send(None)
            ready: list[Any] = wait(running, left_s) if (left_s := deadline.left_s) else []
            if not ready:
                return False, f"it did not end within {deadline_s:g} s"
            try:
                outcome = ready[0].recv()
            except (EOFError, OSError):
                return False, "its process died"
            if outcome is None:
                met.append(ready[0])
            elif not outcome[0]:
                return False, outcome[1]
            else:
                remarks[ready[0]] = outcome[1]
                running.remove(ready[0])
        return True, next(iter(remarks.values()))


def _play(pipe: Connection, place: Place, trial: Callable[..., str], *arguments: Any) -> None:
    def meet() -> None:
        pipe.send(None)
        pipe.recv()

    verified.trust()
    try:
        pipe.send((True, trial(place._replace(meet=meet), *arguments)))
    except Exception as error:  # noqa: BLE001 - a vendor's library or a plug-in may raise anything
        pipe.send((False, str(error) or repr(error)))
    os._exit(0)  # a runtime that has failed may hang or crash as it shuts down
