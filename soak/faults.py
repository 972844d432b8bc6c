"""The faults, and the seeded order in which they come."""

import itertools
import random
import signal
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from soak.disks import Disk
from soak.plan import DURABLE_GRACE_S, NODE_TIMEOUT_S
from soak.processes import Process
from soak.rig import BULK_PORT, Rig

_ROLES = "producer", "consumer", "store", "catalog"
KINDS = (
    *(f"{verb}-{role}" for verb in ("kill", "freeze") for role in _ROLES),
    *("cut-host", "cut-link", "cut-payload", "fill-spill", "fill-data"),
)
# After this share of the run the catalog is only frozen, so that a leak in it has time to show.
_CATALOG_MORTAL_SHARE = 0.5


class Fault(NamedTuple):
    kind: str
    target: str
    inject: Callable[[], None]
    heal: Callable[[], None]
    sustain: Callable[[], None] = lambda: None  # called often, in between
    after_s: float = 0.0  # the start of its round
    lasts_s: float = 0.0


def rounds(rig: Rig) -> Iterator[list[Fault]]:
    """One to three faults that overlap. Kinds are dealt from a shuffled deck, so a short run has most of them."""
    settings, chance = rig.settings, random.Random(rig.settings.seed)
    kinds = settings.only or KINDS
    deck = itertools.chain.from_iterable(chance.sample(kinds, len(kinds)) for _ in itertools.count())
    mortal_for = max(len(KINDS), _CATALOG_MORTAL_SHARE * settings.minutes * settings.faults_per_minute)
    dealt = 0
    while True:
        faults: dict[str, Fault] = {}
        for kind in itertools.islice(deck, chance.randint(1, 3)):
            spare = kind == "kill-catalog" and dealt >= mortal_for and not settings.only
            fault = _aim("kill-store" if spare else kind, rig, chance)
            longest_s = 1.5 * DURABLE_GRACE_S if chance.random() < 0.15 else 2 * NODE_TIMEOUT_S
            timed = fault._replace(after_s=chance.uniform(0, NODE_TIMEOUT_S), lasts_s=chance.uniform(0.1, longest_s))
            faults.setdefault(fault.target.partition(" ")[0], timed)  # one's heal must not undo another
        dealt += len(faults)
        yield list(faults.values())


def _aim(kind: str, rig: Rig, chance: random.Random) -> Fault:
    verb, _, what = kind.partition("-")
    if verb == "kill":
        victim = chance.choice([process for process in rig.having(what) if not process.spared])
        return Fault(kind, victim.name, partial(_kill, rig, victim), partial(rig.start, victim))
    if verb == "freeze":
        victim = chance.choice(rig.having(what))
        return Fault(kind, victim.name, partial(victim.signal, signal.SIGSTOP), partial(victim.signal, signal.SIGCONT))
    if verb == "fill":
        disk: Disk = chance.choice([disk for name, disk in rig.disks.items() if name.startswith(what)])
        return Fault(kind, disk.name, disk.fill, disk.free, disk.fill)
    host, other = chance.sample(rig.hosts, 2)
    if what == "host":
        return Fault(kind, host.name, host.cut, host.heal)
    cut = partial(host.cut, other, port=BULK_PORT if what == "payload" else None)
    return Fault(kind, f"{host.name} from {other.name}", cut, host.heal)


def _kill(rig: Rig, victim: Process) -> None:
    victim.kill()
    if victim.role == "catalog":
        rig.hear()
        rig.checker.catalog_died()
