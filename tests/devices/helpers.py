import contextlib
import mmap

import torch

from streamq.tiers.pages import memory_file


def pattern(nbytes, seed=0):
    return torch.randint(256, (nbytes,), dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))


def arena(nbytes):
    """Shared memory, as the engine maps it."""
    fd = memory_file("arena")
    with contextlib.closing(open(fd, "r+b")) as file:
        file.truncate(nbytes)
        return torch.frombuffer(mmap.mmap(fd, nbytes), dtype=torch.uint8)


def side_stream(device):
    """A side stream behind all that the test has queued."""
    stream = device.stream()
    device.order_after(device.record(), stream)
    return stream
