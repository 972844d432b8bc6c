"""Batches on their way to, from and between devices."""

from collections.abc import Iterator
from functools import partial
from itertools import cycle
from time import perf_counter

import torch

from streamq.bench import accelerator, data
from streamq.bench.data import ROLLOUT_BATCH, ROUNDTRIP_BYTES, STREAM_BATCHES
from streamq.bench.drivers import Mover
from streamq.bench.results import Settings
from streamq.bench.workloads.timing import Measured, Open, repeat

METHODS = {
    "h2d": "Delivery only: the samples are in the engine already, and the time includes indexing every column. "
    "Per-field copies move each tensor of each sample from pageable memory; per-column copies move columns that were "
    "joined beforehand, untimed. The device is synchronised before the clock starts and before it stops.",
    "h2d_stream": f"As h2d, for each of {STREAM_BATCHES} batches that move one after another into as many slots.",
    "d2h": "One put_many of the same device tensors, one for each field of each sample, that per-field copies move.",
    "p2p": "Another process has put the samples from its card, with an HBM budget; the time is that of their delivery "
    "to a device slot. The plain copy goes between the same cards, within one process.",
}


def transfer(open_mover: Open, settings: Settings) -> Measured:
    return _measure(open_mover, settings, [*ROUNDTRIP_BYTES, ROLLOUT_BATCH], batches=1)


def stream(open_mover: Open, settings: Settings) -> Measured:
    return _measure(open_mover, settings, ["10 MB", "40 MB", ROLLOUT_BATCH], STREAM_BATCHES)


async def _measure(open_mover: Open, settings: Settings, cases: list[str], batches: int) -> Measured:
    """Two payloads take turns, so that stale bytes never pass the check."""
    assert settings.device and settings.source_device
    device, source = accelerator.select(settings.device), torch.device(settings.source_device)
    for case in cases:
        payloads = [data.Payload(case, seed) for seed in range(2)]
        async with open_mover(device, source, max(each.nbytes for each in payloads)) as mover:
            once = partial(_move_ms, mover, cycle(payloads), {device, source})
            times = await repeat(once, settings.quick, warmups=4, least=11, fill_s=0.1)
            note = "; ".join([accelerator.model(device), *sorted(mover.paths)])
            yield case, "ms", [ms / batches for ms in times], note


async def _move_ms(mover: Mover, payloads: Iterator[data.Payload], devices: set[torch.device]) -> float:
    written = next(payloads)
    await mover.stage(written)
    for device in devices:
        accelerator.synchronize(device)
    start = perf_counter()
    moved = await mover.move()
    accelerator.synchronize(mover.device)
    elapsed_s = perf_counter() - start
    await mover.check(written, moved)
    return elapsed_s * 1e3
