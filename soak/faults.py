"""The faults, and the seeded order in which they come."""

import itertools
import random
import signal
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from soak.disks import Disk
from soak.job.plan import RANKS_MAX
from soak.plan import NODE_TIMEOUT_S, PAUSE_S
from soak.processes import Process
from soak.rig import BULK_PORT, PORT, Rig

_ROLES = "producer", "consumer", "store", "catalog"
_SIGNALS = "kill", "freeze", "pause"
_CLUSTER_KINDS = (
    *(f"{verb}-{role}" for verb in _SIGNALS for role in _ROLES),
    *("drain-store", "cut-host", "cut-link", "cut-payload", "corrupt-payload", "corrupt-control"),
    *("fill-spill", "fill-data"),
)
_JOB_KINDS = ("kill-job", *(f"{verb}-{role}" for verb in _SIGNALS for role in ("rollout", "reward", "rank")))
KINDS = (*_CLUSTER_KINDS, *_JOB_KINDS)
# After this share of the run neither the catalog nor the whole job is killed, so that a leak has time to show.
_MORTAL_SHARE = 0.5
_CORRUPT_ONE_IN = 20  # packets


class Fault(NamedTuple):
    kind: str
    target: str
    inject: Callable[[], None]
    heal: Callable[[], None]
    sustain: Callable[[], None] = lambda: None  # called often, in between
    after_s: float = 0.0  # the start of its round
    lasts_s: float = 0.0


def rounds(rig: Rig) -> Iterator[list[Fault]]:
    """One to three faults that overlap, and one of the job's. Each round is made only once the last is over."""
    settings, chance = rig.settings, random.Random(rig.settings.seed)
    deck = _deck([*_CLUSTER_KINDS, "drain-store"], settings.only, chance)
    job_deck = _deck([*_JOB_KINDS, *["kill-job"] * 3], settings.only, chance)
    mortal_for = max(len(KINDS), _MORTAL_SHARE * settings.minutes * settings.faults_per_minute)
    dealt = 0
    while True:
        faults: dict[str, Fault] = {}
        instead = {"kill-catalog": "kill-store", "kill-job": "kill-rank"} if dealt >= mortal_for else {}
        for kind in [*itertools.islice(deck, chance.randint(1, 3)), *itertools.islice(job_deck, 1)]:
            fault = _aim(kind if settings.only else instead.get(kind, kind), rig, chance)
            lasts_s = chance.uniform(*PAUSE_S if kind.startswith("pause") else (0.1, 2 * NODE_TIMEOUT_S))
            timed = fault._replace(after_s=chance.uniform(0, NODE_TIMEOUT_S), lasts_s=lasts_s)
            faults.setdefault(fault.target.partition(" ")[0], timed)  # one's heal must not undo another
        dealt += len(faults)
        yield list(faults.values())


def _deck(kinds: Sequence[str], only: Sequence[str], chance: random.Random) -> Iterator[str]:
    """It is shuffled each time that it runs out, so a short run has most kinds."""
    kinds = [kind for kind in kinds if kind in (only or kinds)]
    while kinds:
        yield from chance.sample(kinds, len(kinds))


def _aim(kind: str, rig: Rig, chance: random.Random) -> Fault:
    verb, _, what = kind.partition("-")
    if what == "job":
        ranks, restores = chance.randint(1, RANKS_MAX), chance.random() < 0.7
        target = f"job (to be {'restored' if restores else 'rewound'}, with world_size={ranks})"
        return Fault(kind, target, rig.kill_job, partial(rig.resume_job, ranks, restores))
    if verb in ("kill", "drain"):
        victim = chance.choice([process for process in rig.having(what) if not process.spared])
        if verb == "drain":
            return Fault(kind, victim.name, victim.drain, lambda: None)
        return Fault(kind, victim.name, partial(_kill, rig, victim), partial(rig.start, victim))
    if verb in ("freeze", "pause"):
        victim = chance.choice(rig.having(what))
        return Fault(kind, victim.name, partial(victim.signal, signal.SIGSTOP), partial(victim.signal, signal.SIGCONT))
    if verb == "fill":
        disk: Disk = chance.choice([disk for name, disk in rig.disks.items() if name.startswith(what)])
        return Fault(kind, disk.name, disk.fill, disk.free, disk.fill)
    host, other = chance.sample(rig.hosts, 2)
    if verb == "corrupt":
        rules = _corruption(BULK_PORT if what == "payload" else PORT, chance)
        return Fault(kind, host.name, partial(host.filter, *rules), host.heal)
    if what == "host":
        return Fault(kind, host.name, host.cut, host.heal)
    cut = partial(host.cut, other, port=BULK_PORT if what == "payload" else None)
    return Fault(kind, f"{host.name} from {other.name}", cut, host.heal)


def _corruption(port: int, chance: random.Random) -> list[tuple[str, str]]:
    """Overwrite two bytes beyond the TCP header. A virtual link checks no checksum, so they get through."""
    return [
        (chain, f"{link} eth0 tcp {end} {port} numgen random mod {_CORRUPT_ONE_IN} 0 @th,{8 * at},16 set 0x5555")
        for chain, link in (("input", "iifname"), ("output", "oifname"))
        for end in ("sport", "dport")
        for at in (chance.randrange(40, 80, 2), chance.randrange(80, 1400, 2))
    ]


def _kill(rig: Rig, victim: Process) -> None:
    victim.kill()
    if victim.role in ("catalog", "store"):
        rig.ended(victim)
