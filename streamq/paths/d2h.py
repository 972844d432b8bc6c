"""A card to the arena: a unit's device columns are packed on the card, and leave it in one transfer."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch

from streamq.devices import open_device
from streamq.paths import pins
from streamq.paths.driver import Pages, Source
from streamq.paths.lanes import STAGING_BYTES, Lane, Lanes
from streamq.paths.shm import gather
from streamq.sizes import KiB

_DIRECT_BYTES_MIN = 256 * KiB
# Every vendor's kernels take these. Other dtypes move as the integers of their width, so nothing is ever cast.
_COMMON = {torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8}
_BY_WIDTH = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dtype not in _COMMON:
        tensor = tensor.detach().resolve_conj().resolve_neg()
        tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
        tensor = tensor.view(_BY_WIDTH[tensor.element_size()])
    return tensor if tensor.ndim == 1 else tensor.reshape(-1)


def clone(tensor: torch.Tensor) -> torch.Tensor:
    """A copy on the tensor's card, queued on the caller's stream."""
    with open_device(tensor.device).failing("submit() was copying a tensor"):
        if tensor.dtype in _COMMON or tensor.is_complex():
            return tensor.detach().clone()
        return _flat(tensor).clone().view(tensor.dtype).view(tensor.shape)


def confirm(card: torch.device) -> None:
    """After a blocking copy to the host, which an NPU makes even if it has dropped the work that fills the tensor."""
    if (device := open_device(card)).vendor.has_task_queue:
        device.wait(device.record())


def pack(lane: Lane, block: torch.Tensor, columns: Iterable[tuple[int, int, Sequence[torch.Tensor]]]) -> None:
    """Concatenate each column's tensors into its range of `block`, in one launch for many."""
    with lane.device.failing("a put's tensors were being packed"), torch.no_grad(), lane.device.on(lane.stream):
        for start, end, tensors in columns:
            if end > start:
                for tensor in tensors:
                    lane.device.check_format(tensor)
                flat = list(map(_flat, tensors))
                torch.cat(flat, out=block[start:end].view(flat[0].dtype))


def download(lanes: Lanes, lane: Lane, block: torch.Tensor, memory: memoryview, pages: Pages | None) -> None:
    """Copy `block` into `memory`, which is the arena at `pages`, and wait for it."""
    nbytes = len(block)
    if pages is not None and nbytes >= _DIRECT_BYTES_MIN:
        cuts = range(pages.chunk_bytes - pages.offset % pages.chunk_bytes, nbytes, pages.chunk_bytes)
        if not cuts or nbytes > STAGING_BYTES:
            with pins.pinned(lanes, lane.device, [(pages, nbytes)]) as arena:
                if arena is not None:
                    lane.drain()  # so that a card which hangs has no write to the arena left in its queue
                    try:
                        lane.copy(torch.frombuffer(memory, dtype=torch.uint8), block, cuts)
                    finally:
                        lane.drain()
                    return
    arrived: tuple[int, memoryview] | None = None
    for start in [*range(0, nbytes, STAGING_BYTES), nbytes]:
        staged = None
        if start < nbytes:
            staging = lane.staging()
            staged = start, staging.memory[: nbytes - start]
            lane.copy(staging.tensor[: nbytes - start], block[start : start + STAGING_BYTES])
        if arrived is not None:  # while the next block is in flight
            gather([(Source("dram", arrived[1]), 0, arrived[0], len(arrived[1]))], memory)
        lane.drain()
        arrived = staged
