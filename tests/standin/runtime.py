"""The state of two pretend cards: lazy streams, events, memory accounts, pinned ranges and broken rules."""

import collections
import contextlib
import os
import threading
import weakref

import torch

from tests.standin.task_queue import TaskQueue

POISON = 0xA5
CARDS = 2
VISIBLE = {"cuda": "CUDA_VISIBLE_DEVICES", "npu": "ASCEND_RT_VISIBLE_DEVICES"}
PIN_FLAGS = {"cuda": (0, 1, 2, 3), "npu": (0x10000000, 0x10000002)}


class Runtime:
    """What `install` returns. The attributes up to `violations` are switches, also accepted by `install`."""

    def __init__(self, vendor):
        self.memory_limit = 1 << 30  # bytes per card
        self.host_registration = True
        self.registered_is_pinned = True  # False on older Ascend drivers
        self.ipc = True
        self.uuids = True
        self.kernel = "6.6.0"
        self.verified = True  # as if `streamq doctor --verify` had passed here
        self.initialised = True
        self.hung = False  # no stream gets anywhere
        self.fault = None  # what a kernel died of
        self.violations = []
        self.counts = collections.Counter()  # h2d, d2h, d2d, p2p, each with a `_bytes` twin; kernel; stream_sync
        self.vendor = vendor
        visible = os.environ.get(VISIBLE[vendor])
        self.cards = list(range(CARDS)) if visible is None else [int(card) for card in visible.split(",") if card]
        self.used = [0] * len(self.cards)
        self.registered = {}  # address -> length
        self.pinned_by_torch = {}
        self.lock = threading.RLock()
        self.streams = []
        self.queues = [TaskQueue() for _ in self.cards]
        self.transfers = [set() for _ in self.cards]  # the sends and receives in flight
        self.global_group = "the user's"  # from which HCCL derives communicators
        self.default_streams = [Stream(self, index) for index in range(len(self.cards))]
        self.thread = _ThreadState()
        self.thread.bound = True
        self.undo = contextlib.ExitStack()

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        self.uninstall()
        if kind is None:
            self.check()

    def uninstall(self):
        self.undo.close()
        for stream in self.streams:
            stream.queue.clear()

    def check(self):
        broken, self.violations = self.violations, []
        assert not broken, f"{self.vendor} rules were broken: {broken}"

    def violate(self, rule):
        self.violations.append(rule)

    def require_bound(self, action):
        if not self.thread.bound and threading.current_thread() is not threading.main_thread():
            self.violate(f"{action} in a thread that did not set its device")

    def index(self, device=None):
        if device is not None and not isinstance(device, int):
            device = torch.device(device).index
        if device is None:
            self.require_bound("the current device was used")
            return self.thread.device
        if not 0 <= device < len(self.cards):
            raise RuntimeError(f"invalid device ordinal {device}")
        return device

    def current_stream(self, device=None):
        index = self.index(device)
        return self.thread.streams.get(index, self.default_streams[index])

    def launch(self, count=1):
        self.counts["kernel"] += count
        if self.vendor == "cuda":
            self.report_fault()
        if error := self.thread.error:
            self.thread.error = None
            raise RuntimeError(f"CUDA error: {error}")

    def report_fault(self):
        if self.fault is not None:
            raise RuntimeError(self.fault)

    def register(self, address, nbytes, flags):
        self.require_bound("host memory was registered")
        if flags not in PIN_FLAGS[self.vendor]:
            self.violate(f"pin flags {flags:#x} are not this vendor's")
        elif self.vendor == "npu" and address % 4096:
            self.violate("a registered address is not aligned to 4 KiB")
        elif self.vendor == "npu" and tuple(map(int, self.kernel.split(".")[:2])) <= (5, 10):
            self.violate("foreign memory was registered on a kernel up to 5.10")
        elif self.host_registration:
            with self.lock:
                if not any(start < address + nbytes and address < start + size for start, size in self._pinned()):
                    self.registered[address] = nbytes
                    return 0
        return self._fail("host registration failed")

    def unregister(self, address):
        with self.lock:
            if address not in self.registered:
                return self._fail("the range is not registered")
            end = address + self.registered.pop(address)
            if any(address <= host < end for stream in self.streams for _, host in list(stream.queue)):
                self.violate("host memory was unregistered under a pending DMA")
        return 0

    def is_pinned(self, address, nbytes=1):
        """Whether one pinned range holds all these bytes."""
        ranges = self._pinned() if self.registered_is_pinned else list(self.pinned_by_torch.items())
        return any(start <= address and address + nbytes <= start + size for start, size in ranges)

    def pin(self, tensor):
        storage = tensor.untyped_storage()
        if storage.nbytes():
            self.pinned_by_torch[storage.data_ptr()] = storage.nbytes()
            weakref.finalize(storage, self.pinned_by_torch.pop, storage.data_ptr(), None)
        return tensor

    def _pinned(self):
        return [*self.registered.copy().items(), *self.pinned_by_torch.copy().items()]

    def _fail(self, error):
        if self.vendor == "cuda":  # stays with the thread until its next kernel launch
            self.thread.error = error
        return 1


class _ThreadState(threading.local):
    def __init__(self):
        self.device, self.streams, self.bound, self.error = 0, {}, False, None


class Stream:
    def __init__(self, runtime, index, sync_launch=False):
        self.runtime, self.device_index = runtime, index
        self.task_queue = runtime.queues[index] if runtime.vendor == "npu" and not sync_launch else None
        self.queue = collections.deque()  # (work, host address under DMA)
        self.queued = self.done = 0
        self.behind = {}  # other stream -> how much of it precedes whatever is queued here next
        runtime.streams.append(self)

    def admits(self):
        return self.task_queue is None or self.task_queue.admit()

    def enqueue(self, work, blocks=(), host=0):
        if not self.admits():
            return
        with self.runtime.lock:
            self.queue.append((work, host))
            self.queued += 1
            for block in blocks:
                block.uses[self] = self.queued

    def run_to(self, position):
        with self.runtime.lock, torch.inference_mode():
            while self.done < position and self.queue and not self.runtime.hung:
                work, _ = self.queue.popleft()
                self.done += 1
                work()

    def follow(self, other, position, behind):
        with self.runtime.lock:
            self.enqueue(lambda: other.run_to(position))
            for stream, count in [(other, position), *behind.items()]:
                self.behind[stream] = max(self.behind.get(stream, 0), count)

    def wait_stream(self, other):
        self.follow(other, other.queued, dict(other.behind))

    def wait_event(self, event):
        if event.recorded():
            if self.runtime.vendor == "npu" and event.stream.device_index != self.device_index:
                self.runtime.violate("a stream waited for another card's event")
            if self.task_queue is None and event.stream.task_queue and event.stream.done < event.position:
                self.runtime.violate("a stream that bypasses the task queue waited for an event that may be in it")
            self.follow(event.stream, event.position, event.behind)

    def record_event(self, event=None):
        event = event or Event(self.runtime)
        event.record(self)
        return event

    def synchronize(self):
        self.runtime.counts["stream_sync"] += 1
        if self.task_queue is not None:
            self.task_queue.catch_up()
            self.task_queue.admit()
        self.run_to(self.queued)

    def query(self):
        if self.runtime.vendor == "npu":
            self.runtime.violate("Stream.query blocks on an NPU: query an event")
        self.run_to(self.queued)
        return True


class Event:
    def __init__(self, runtime):
        self.runtime, self.stream = runtime, None
        runtime.counts["event"] += 1

    def __del__(self):
        """torch_npu destroys an event through the task queue, and swallows the error that it may get there."""
        queue = self.stream and self.runtime.current_stream(self.stream.device_index).task_queue
        if queue and queue.state == "failed":
            queue.state = "dead"

    def record(self, stream=None):
        stream = stream or self.runtime.current_stream()
        if self.stream and self.stream.task_queue and not stream.task_queue and self.stream.done < self.position:
            self.runtime.violate("an event was recorded again, and its record in the task queue may come later and win")
        self.fate = "launched" if stream.admits() else "dropped" if stream.task_queue.state == "dead" else "discarded"
        self.stream, self.position, self.behind, self.polls = stream, stream.queued, dict(stream.behind), 0

    def recorded(self):
        if self.stream is None:
            self.runtime.violate("an event was used that was never recorded")
        return self.stream is not None

    def wait(self, stream=None):
        (stream or self.runtime.current_stream()).wait_event(self)

    def query(self):
        """Pending work finishes at the third poll, whatever other events are doing."""
        if self.runtime.vendor == "cuda":
            self.runtime.report_fault()
        if not self.recorded():
            return True
        if self.fate != "launched":
            self.stream.task_queue.catch_up()
            return self.fate == "discarded"
        self.polls += 1
        if self.polls >= 3:
            self.stream.run_to(self.position)
        with self.runtime.lock:
            return self.stream.done >= self.position

    def synchronize(self):
        self.runtime.require_bound("an event was waited for")
        self.runtime.report_fault()
        if not self.recorded():
            return
        if self.fate == "discarded":
            self.stream.task_queue.catch_up()
            return
        self.stream.run_to(self.position)
        if self.fate == "dropped" or self.stream.done < self.position:
            self.runtime.violate("a thread would wait for an event for ever")
