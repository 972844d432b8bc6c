"""What the doctor's child processes do. Each trial returns a remark, or raises to fail."""

from __future__ import annotations

import contextlib
import time
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

import streamq
from streamq.devices import Staging, open_device
from streamq.errors import DeviceError, PathError
from streamq.sizes import KiB, MiB

_SAMPLES, _BATCH_SIZE, _REPEATS = 16, 4, 3
_BATCHES_IN_A_ROW = 8
_FRACTAL_NZ = 29


class Place(NamedTuple):
    """Where a trial runs. `meet()` returns once each of the trial's processes has called it or has ended."""

    address: str
    stream: str
    options: dict[str, Any]
    meet: Callable[[], object] = int

    def connect(self, **options: Any) -> contextlib.AbstractContextManager[streamq.sync.Client]:
        return streamq.sync.connect(self.address, **self.options, **options)


class Trip(NamedTuple):
    path: str  # that must deliver the batches
    source: str
    target: str
    sample_bytes: int = 512 * KiB
    hbm: bool = False  # the samples stay on the card of another process


def travel(place: Place, trip: Trip) -> str:
    """Known bytes must arrive intact by the trip's path."""
    with place.connect(paths=[trip.path, *(["h2d"] if trip.hbm and trip.path != "fabric" else [])]) as sq:
        stream = sq.stream(place.stream, keep=True)
        columns = None if trip.hbm else _write(stream, trip)
        place.meet()
        how, keys, nbytes = _read(stream, trip), _keys(stream.name), _SAMPLES * trip.sample_bytes
        slot = torch.empty(nbytes + MiB, dtype=torch.uint8, device=trip.target)
        get_s = _best(lambda: stream.get(keys, into=slot))
        stream.delete(keys)
        figure = f"read in {1e3 * get_s:.2f} ms"
        if columns and trip.source != "cpu":
            again = sq.stream(f"{place.stream}-again", keep=True)

            def put_and_delete() -> None:
                again.put_many(keys, columns)
                again.delete(keys)

            put_s = _best(put_and_delete)
            figure = f"put and deleted in {1e3 * put_s:.2f} ms"
    return ", ".join(filter(None, [how, f"{nbytes // KiB} KiB {figure}"]))


def own_hbm(place: Place, trip: Trip) -> str:
    open_device(trip.source).bind()
    with place.connect(hbm="64MiB") as sq:
        _write(sq.stream(place.stream, keep=True), trip)
        place.meet()
        place.meet()
    return ""


def cross(place: Place, own: str, other: str) -> str:
    """Two processes read each other's HBM at once, and their own streams must go on working meanwhile."""
    open_device(own).bind()
    trip = Trip("collective", own, own)
    with place.connect(hbm="64MiB", paths=["collective", "h2d"]) as sq:
        _write(mine := sq.stream(f"{place.stream}-{own}", keep=True), trip)
        place.meet()
        _read(sq.stream(f"{place.stream}-{other}"), trip)
        place.meet()
        mine.delete(_keys(mine.name))
    return ""


def fail_an_op(place: Place, card: str) -> str:
    """A copy into memory that has been freed fails to launch. No put behind it may store wrong bytes."""
    open_device(card).bind()
    expected, told = _sample("k", KiB)["tokens"], False
    with place.connect() as sq:
        stream, value = sq.stream(place.stream, keep=True), expected.to(card)
        freed, pinned = torch.empty_like(value), expected.pin_memory()
        stream.put("before", {"x": value})
        freed.untyped_storage().resize_(0)
        try:
            freed.copy_(pinned, non_blocking=True)
            stream.put("k", {"x": value + 1})
        except DeviceError as error:
            told = "discarded" not in str(error)  # then it carries torch's own error
        except RuntimeError:
            return "torch raised it before the put"
        else:
            if not torch.equal(stream.get(["k"])["x"][0], expected + 1):
                raise PathError("WRONG BYTES were stored")
            return "the op did not fail, so this settles nothing"
    try:
        (value + 1).cpu()
    except RuntimeError:
        told = True
    if not told:
        raise DeviceError("the put was refused, but torch's own error was swallowed")
    return "the put behind it was refused"


def refuse_private_format(place: Place, card: str) -> str:
    import torch_npu

    torch_npu.npu.config.allow_internal_format = True
    weight = torch.arange(32 * 48, dtype=torch.float16).view(32, 48)
    with place.connect() as sq:
        stream = sq.stream(place.stream, keep=True)
        try:
            stream.put("k", {"x": torch_npu.npu_format_cast(weight.to(card), _FRACTAL_NZ)})
        except DeviceError:
            return "refused"
        if not torch.equal(stream.get(["k"])["x"][0], weight):
            raise PathError("WRONG BYTES were stored")
    return "this card has no such format"


def nest(place: Place, card: str) -> str:
    """Nothing of streamq's needs nested tensors on a card, so a card that lacks them passes."""
    rows = [torch.arange(3), torch.arange(5)]
    with place.connect() as sq:
        (stream := sq.stream(place.stream, keep=True)).put_many(["a", "b"], {"x": rows})
        column: Any = stream.get(["a", "b"], into=torch.empty(MiB, dtype=torch.uint8, device=card))["x"]
        try:
            back = [row.cpu() for row in column.nested().unbind()]
        except (RuntimeError, TypeError) as error:
            return f"but Ragged.nested() does not work here ({str(error).splitlines()[0]}): use values and offsets"
    if not all(map(torch.equal, back, rows)):
        raise PathError("WRONG BYTES in a nested tensor")
    return ""


def time_batches(place: Place, card: str) -> str:
    """Batches in a row, beside as many plain copies from pinned memory."""
    device, figures = open_device(card), []
    device.bind()
    for megabytes in (10, 40):
        nbytes, keys = megabytes * 10**6, [str(row) for row in range(_BATCHES_IN_A_ROW)]
        with place.connect() as sq:
            stream, value = sq.stream(f"{place.stream}-{megabytes}", keep=True), torch.empty(nbytes // 4)
            for key in keys:
                stream.put(key, {"x": value.fill_(int(key))})  # equal values would be stored once
            stream.finish()
            into = sq.register_buffers([device.allocate(nbytes + MiB) for _ in range(2)])
            for task in ("warm", "timed"):
                batches = stream.consume(["x"], batch_size=1, into=into, task=task, prefetch=2)
                times = [time.perf_counter() for _ in batches]
            stream.delete(keys)
        batch_s = (times[-1] - times[0]) / (len(times) - 2)  # the second may have landed with the first
        with contextlib.closing(Staging(device, nbytes)) as pinned:
            side = device.stream()
            block, began = device.allocate(nbytes, side), time.perf_counter()
            for _ in keys:
                device.copy(block, pinned.tensor, side)
            device.wait(device.record(side))
        copy_s = (time.perf_counter() - began) / len(keys)
        figures.append(f"{megabytes} MB in {1e3 * batch_s:.3g} ms against {1e3 * copy_s:.3g} ms for a pinned copy")
    return ", ".join(figures)


def _best(call: Callable[[], object]) -> float:
    times = []
    for _ in range(_REPEATS):
        began = time.perf_counter()
        call()
        times.append(time.perf_counter() - began)
    return min(times)


def _sample(key: str, nbytes: int) -> dict[str, torch.Tensor]:
    generator = torch.Generator().manual_seed(seed := zlib.crc32(key.encode()))
    tokens = torch.randint(1 << 62, (nbytes // 8 + seed % 7,), generator=generator)
    return {"tokens": tokens, "reward": torch.rand((), generator=generator)}


def _keys(stream: str) -> list[str]:
    return [f"{stream}/{row}" for row in range(_SAMPLES)]


def _write(stream: streamq.sync.Stream, trip: Trip) -> dict[str, Any]:
    samples = [_sample(key, trip.sample_bytes) for key in _keys(stream.name)]
    columns = {field: [sample[field].to(trip.source) for sample in samples] for field in samples[0]}
    stream.put_many(_keys(stream.name), columns)
    stream.finish()
    return columns


def _read(stream: streamq.sync.Stream, trip: Trip) -> str:
    """Batches are cloned where they land and compared only at the end, so a slot that is rewritten early shows."""
    landed: dict[str, Any] = {}
    how = ""
    with stream.consume(["tokens", "reward"], batch_size=_BATCH_SIZE, device=trip.target) as batches:
        for batch in batches:
            reasons = {choice.path: choice.reason for choice in batch.paths}
            if trip.path not in reasons:
                raise PathError(f"it fell back to {batch.paths[0].path}: {batch.paths[0].reason}")
            how = reasons[trip.path].partition("; ")[2]
            for row, key in enumerate(batch.keys):
                landed[key] = {field: batch[field][row].clone() for field in batch.fields}
    for key in _keys(stream.name):
        for field, expected in _sample(key, trip.sample_bytes).items():
            if key not in landed or not torch.equal(landed[key][field].cpu(), expected):
                raise PathError(f"WRONG BYTES in field {field!r} of sample {key!r}")
    return how
