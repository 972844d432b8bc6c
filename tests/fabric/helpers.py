import collections
import os
import threading
import weakref

import torch

from streamq.client.write import hbm_pool
from streamq.net import fabric
from tests import support
from tests.standin.memory import Block

ON = {"fabric": "tcp"}
KiB, MiB = 1 << 10, 1 << 20
_HOME = os.stat("/proc/self/ns/net").st_ino


class Watch:
    """Passes calls on to real transfer engines, and holds their callers to RDMA's rules, which TCP would forgive."""

    def __init__(self, real):
        self.engines = weakref.WeakSet()
        self.registered = []  # the length of each range, as it came
        self.calls = []  # the lengths of each read's entries
        self.most_in_flight = 0
        self.refuses = lambda nbytes: False
        self.before_read = self.after_read = lambda peer: None
        self.real, self.in_flight, self.lock = real, collections.Counter(), threading.Lock()

    def engine(self):
        assert os.stat("/proc/thread-self/ns/net").st_ino != _HOME, "Mooncake would listen on the machine's own network"
        self.engines.add(engine := _Engine(self))
        return engine

    @property
    def ranges(self):
        return sum(len(engine.ranges) for engine in self.engines)


class _Engine:
    def __init__(self, watch):
        self.watch, self.real, self.ranges = watch, watch.real(), {}

    def __getattr__(self, name):
        return getattr(self.real, name)

    def register_memory(self, address, nbytes):
        if self.watch.refuses(nbytes) or self.real.register_memory(address, nbytes):
            return -1
        self.watch.registered.append(nbytes)
        self.ranges[address] = address + nbytes
        return 0

    def unregister_memory(self, address):
        del self.ranges[address]
        return self.real.unregister_memory(address)

    def batch_transfer_sync_read(self, peer, here, there, lengths):
        watch, ranges = self.watch, self.ranges.copy().items()
        assert all(any(a <= at and at + n <= b for a, b in ranges) for at, n in zip(here, lengths, strict=True))
        with watch.lock:
            watch.calls.append(lengths)
            watch.in_flight[peer] += len(lengths)
            watch.most_in_flight = max(watch.most_in_flight, watch.in_flight[peer])
        watch.before_read(peer)
        result = self.real.batch_transfer_sync_read(peer, here, there, lengths)
        with watch.lock:
            watch.in_flight[peer] -= len(lengths)
        watch.after_read(peer)
        return result


def give_cards_addresses(patch):
    """A stand-in card's bytes are in host memory, so with their true address the TCP transport can play a NIC."""
    patch.setattr(Block, "address", property(lambda block: block.memory.data_ptr(), lambda *_: None), raising=False)
    for module in (fabric, hbm_pool):
        patch.setattr(module, "reaches", lambda spec, vendor: True)


def once(action):
    """A hook for `Watch` that acts the first time only."""
    first = threading.Lock()
    return lambda peer: first.acquire(blocking=False) and action()


async def put(stream, count, nbytes, prefix="k", device="cpu"):
    """One unit, or a few. Field "x" is each key's `payload`."""
    keys = [f"{prefix}{i}" for i in range(count)]
    await stream.put_many(keys, {"x": [support.payload(key, nbytes).to(device) for key in keys]})
    return keys


def slot(nbytes, device="cpu"):
    return torch.empty(nbytes, dtype=torch.uint8, device=device)


def route(batch):
    """The path and the reason of a batch that came by one."""
    ((path, reason, _),) = batch.paths
    return path, reason
