"""The timed loops. Each takes a way to open a system's driver, and yields (case, unit, measurements[, note])."""

from collections.abc import Callable
from functools import partial

from streamq.bench.heavy import SHAPES
from streamq.bench.results import Settings
from streamq.bench.workloads import device, grouped, host, samples, tiers
from streamq.bench.workloads.timing import Measured, Open

FAMILIES: dict[str, dict[str, Callable[[Open, Settings], Measured]]] = {
    "host": {"roundtrip": host.roundtrip, "rollout": host.rollout, "bulk": host.bulk, "backlog": host.backlog},
    "samples": {name: partial(samples.measure, name) for name in SHAPES},
    "tiers": {
        "spill": tiers.spill,
        "prefetch": tiers.prefetch,
        "durable": host.rollout,
        "checkpoint": tiers.checkpoint,
    },
    "device": {"h2d": device.transfer, "h2d_stream": device.stream, "d2h": device.transfer, "p2p": device.transfer},
    "grouped": {"grouped_rollout": grouped.rollout, "grouped_backlog": grouped.backlog},
    "verl": {"kv_roundtrip": host.roundtrip, "kv_rollout": host.rollout, "backend": host.roundtrip},
}
WORKLOADS = {name: loop for family in FAMILIES.values() for name, loop in family.items()}
METHODS = tiers.METHODS | device.METHODS | grouped.METHODS | samples.METHODS
