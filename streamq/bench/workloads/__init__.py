"""The timed loops. Each takes a way to open a system's driver, and yields (case, unit, measurements[, note])."""

from streamq.bench.workloads import device, grouped, host, tiers

WORKLOADS = {
    "roundtrip": host.roundtrip,
    "rollout": host.rollout,
    "bulk": host.bulk,
    "backlog": host.backlog,
    "spill": tiers.spill,
    "prefetch": tiers.prefetch,
    "durable": host.rollout,
    "checkpoint": tiers.checkpoint,
    "h2d": device.transfer,
    "h2d_stream": device.stream,
    "d2h": device.transfer,
    "p2p": device.transfer,
    "grouped_rollout": grouped.rollout,
    "grouped_backlog": grouped.backlog,
    "kv_roundtrip": host.roundtrip,
    "kv_rollout": host.rollout,
    "backend": host.roundtrip,
}
FAMILIES = {
    "host": ["roundtrip", "rollout", "bulk", "backlog"],
    "tiers": ["spill", "prefetch", "durable", "checkpoint"],
    "device": ["h2d", "h2d_stream", "d2h", "p2p"],
    "grouped": ["grouped_rollout", "grouped_backlog"],
    "verl": ["kv_roundtrip", "kv_rollout", "backend"],
}
METHODS = tiers.METHODS | device.METHODS | grouped.METHODS
