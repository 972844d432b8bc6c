"""Device allocations, and their sharing between real processes."""

import itertools
import mmap
import os
import threading
import weakref

import torch

_addresses = itertools.count((1 << 60) + 512, 1 << 36)  # never mapped, so the host faults on them, as on real ones
_blocks = weakref.WeakValueDictionary()
_counters = {}
_LANDING_THREADS = ("streamq-prefetcher", "streamq-get", "streamq-move")


class Block:
    """An allocation, which also plays the part of a device tensor's storage. Queued work does not keep it alive."""

    memory = None
    released = False

    def __init__(self, runtime, index, memory, imported=False):
        self.size = 0 if imported else memory.nbytes()
        with runtime.lock:
            if runtime.used[index] + self.size > runtime.memory_limit:
                raise torch.cuda.OutOfMemoryError(f"{runtime.vendor.upper()} out of memory ({self.size} bytes)")
            runtime.used[index] += self.size
        self.runtime, self.index, self.imported = runtime, index, imported
        self.stream = runtime.current_stream(index)
        self.uses, self.recorded, self.counters = {}, set(), []
        self.address, self.format = (address := next(_addresses)), 2
        _blocks[address >> 36] = self
        self.memory = memory

    def __del__(self):
        if self.memory is None:
            return
        with self.runtime.lock:
            if not any(_counters.pop(counter) for counter in self.counters):  # else torch holds the memory for good
                self.runtime.used[self.index] -= self.size
            for stream, position in self.uses.items():
                ordered = stream is self.stream or stream in self.recorded
                ordered = ordered or self.stream.behind.get(stream, 0) >= position
                if stream.done < position and stream.queue and (self.imported or not ordered):
                    self.runtime.violate("device memory was freed while a stream had work queued on it")
            if self.imported and threading.current_thread().name.startswith(_LANDING_THREADS):
                self.runtime.violate("a landing thread closed a mapping, which synchronises the card")
            if self.counters:  # importers see what the allocator's next user writes
                self.memory.fill_(0xDD)

    def data_ptr(self):
        return self.address

    def resize_(self, nbytes):
        """Only to nothing. A copy to or from it then fails to launch."""
        assert nbytes == 0
        self.released = True

    def nbytes(self):
        return self.memory.nbytes()

    def __getattr__(self, name):
        if self.memory is not None and name == f"_share_{self.runtime.vendor}_":
            return self._share
        raise AttributeError(name)

    def _share(self):
        if not self.runtime.ipc:
            raise RuntimeError("IPC is not supported")
        if self.imported or self.format != 2:
            raise RuntimeError("imported memory and private formats cannot be shared")
        with self.runtime.lock:
            fd, size = self.memory._share_fd_cpu_()
        counter = f"/counter-{self.address}-{len(self.counters)}".encode()
        self.counters.append(counter)
        _counters[counter] = 1
        return self.index, f"{os.getpid()} {fd} {os.fstat(fd).st_ino}".encode(), size, 0, counter, 0, bytes(64), True


def block_at(address):
    return _blocks.get(address >> 36)


def release_counter(counter, position):
    _counters[counter] -= 1


def open_shared(runtime, index, handle, size, offset, counter, position, event, wait):
    runtime.require_bound("device memory was imported")
    pid, fd, inode = map(int, handle.split())
    if not runtime.ipc or pid == os.getpid():
        raise RuntimeError("IPC is not supported" if pid != os.getpid() else "invalid device context")
    path = f"/proc/{pid}/fd/{fd}"
    try:
        if os.stat(path).st_ino != inode:
            raise FileNotFoundError(path)
        with open(path, "r+b") as file:
            memory = torch.frombuffer(mmap.mmap(file.fileno(), size), dtype=torch.uint8)
    except OSError as error:
        raise RuntimeError("invalid resource handle") from error
    return Block(runtime, runtime.index(index), memory.untyped_storage(), imported=True)
