"""Host memory to a card, in a number of transfers that follows the bytes, never the samples or the fields."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, pairwise

from streamq.devices import DeviceFull, open_device
from streamq.paths import pins
from streamq.paths.driver import CPU, Copy, Offer, Pages, Route, Target
from streamq.paths.lanes import STAGING_BYTES, Lane, Lanes, Range, tensor_of, windows
from streamq.paths.shm import gather
from streamq.paths.steps import Steps, finish
from streamq.sizes import KiB, MiB

_BYTES_PER_S = 20e9
_DIRECT_BYTES_MIN = 256 * KiB  # below this, a copy on the host is cheaper than a second transfer
_DIRECT_RANGES_MAX = 512  # and one more for every `_BYTES_PER_RANGE`: each costs microseconds of Python to scatter
_BYTES_PER_RANGE = 64 * KiB
_DIRECT_WINDOWS = 4  # and one more for every `_BYTES_PER_WINDOW`
_BYTES_PER_WINDOW = 2 * MiB


class HostToDevicePath:
    def __init__(self, lanes: Lanes) -> None:
        self._lanes = lanes

    def offer(self, route: Route) -> Offer:
        if route.tier != "dram" or route.device == CPU or route.distance == "network":
            return Offer(None, "it moves host memory to a card")
        return Offer(route.nbytes / _BYTES_PER_S, "the units are in host memory and the buffer is on a card")

    def move(self, copies: Sequence[Copy], target: Target) -> str:
        return finish(self.steps(copies, target))

    def steps(self, copies: Sequence[Copy], target: Target) -> Steps[str]:
        with self._lanes.use(open_device(target.device)) as lane:
            why_not = yield from self._move_directly(lane, copies, target)
            if why_not is None:
                return "straight from the pinned arena"
            stage(lane, copies, target)
            yield from lane.draining()
            return f"through pinned staging, as {why_not}"

    def _move_directly(self, lane: Lane, copies: Sequence[Copy], target: Target) -> Steps[str | None]:
        span = copies[-1][2] + copies[-1][3] - copies[0][2]
        if span < _DIRECT_BYTES_MIN:
            return "it is small"
        if len(copies) > _DIRECT_RANGES_MAX + span // _BYTES_PER_RANGE:
            return "it is scattered over the arena"
        ranges, blocks, rest, nbytes = list[Range](), dict[int, tuple[Pages, int]](), list[Copy](), 0
        for copy in copies:
            source, offset, at, length = copy
            if (pages := source.pages) is None:
                rest.append(copy)
            else:
                ranges.append((pages.offset + offset, at, length))
                blocks[pages.offset] = pages, len(source.memory)
                nbytes += length
        if (rest_bytes := sum([copy[3] for copy in rest])) > nbytes and nbytes + rest_bytes > _DIRECT_BYTES_MIN:
            return "most of it is not in a pinnable part of the arena"
        if nbytes < _DIRECT_BYTES_MIN:
            return "it is small"
        spans = windows(ranges)
        if len(spans) > _DIRECT_WINDOWS + nbytes // _BYTES_PER_WINDOW or sum([w[1] - w[0] for w in spans]) > 2 * nbytes:
            return "it is scattered over the arena"
        with pins.pinned(self._lanes, lane.device, blocks.values()) as arena:
            if arena is None:
                return "the arena cannot be pinned"
            try:
                lane.pull(target, arena.tensor, spans, arena.chunk_bytes)
                if rest:
                    stage(lane, rest, Target(target.device, target.memory, target.tensor, exclusive=False))
                yield from lane.draining()
            except DeviceFull:
                return "the card has no room to rearrange it"
            finally:
                lane.drain()
        return None


def stage(
    lane: Lane, copies: Sequence[Copy], target: Target, fill: Callable[[Sequence[Copy], memoryview], None] = gather
) -> None:
    """Lay the batch out in staging blocks, each filled while the one before is in flight."""
    tensor = tensor_of(target)
    if not target.exclusive and any(one[2] + one[3] != two[2] for one, two in pairwise(copies)):
        starts = list(accumulate((copy[3] for copy in copies), initial=0))
        scratch = lane.scratch(starts.pop())
        packed = [(source, offset, at, nbytes) for (source, offset, _, nbytes), at in zip(copies, starts, strict=True)]
        stage(lane, packed, target._replace(tensor=scratch), fill)
        lane.scatter(tensor, scratch, [(at, copy[2], copy[3]) for copy, at in zip(copies, starts, strict=True)])
        return
    for start, part in blocks(copies, STAGING_BYTES):
        nbytes = part[-1][2] + part[-1][3]
        block = lane.staging()
        fill(part, block.memory)
        lane.copy(tensor[start : start + nbytes], block.tensor[:nbytes])


def blocks(copies: Sequence[Copy], block_bytes: int) -> Iterator[tuple[int, list[Copy]]]:
    """Cut copies into those of one block each, with offsets in that block."""
    start, part = copies[0][2], list[Copy]()
    for source, offset, at, nbytes in copies:
        while at + nbytes > start + block_bytes:
            fits = max(start + block_bytes - at, 0)
            if fits:
                part.append((source, offset, at - start, fits))
            yield start, part
            offset, at, nbytes = offset + fits, at + fits, nbytes - fits
            start, part = at, []
        part.append((source, offset, at - start, nbytes))
    yield start, part
