"""NCCL and HCCL, played by gloo on loopback."""

import contextlib
import os
import threading
from datetime import timedelta
from types import SimpleNamespace

import torch
import torch.distributed as dist


def backend_class(runtime):
    class Backend:
        Options = SimpleNamespace

        def __init__(self, store, rank, size, options):
            if runtime.vendor == "npu" and not getattr(options, "group_id", ""):
                runtime.violate("an HCCL group has no group_id")
            if runtime.vendor == "npu" and not getattr(options, "global_ranks_in_group", ()):
                runtime.global_group = self
                runtime.violate("an HCCL group with no global ranks has replaced the user's global group")
            if runtime.vendor == "npu" and {"RANK_TABLE_FILE", "ROOTINFO_SUBCOMM_ENABLE"} & os.environ.keys():
                runtime.violate("an HCCL link was derived from the ranks of the user's job")
            self.work = None
            gloo = dist.ProcessGroupGloo._Options()
            gloo._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
            gloo._timeout = timedelta(seconds=60)
            self.gloo, self.peer = dist.ProcessGroupGloo(store, rank, size, gloo), 1 - rank

        def send(self, tensors, peer, tag):
            self.work = Work(runtime, tensors[0], lambda: self.gloo.send([tensors[0].host], peer, 0))
            return self.work

        def recv(self, tensors, peer, tag):
            self.work = Work(runtime, tensors[0], lambda: self.gloo.recv([tensors[0].host], peer, 0))
            return self.work

        def abort(self, reason=None):
            with contextlib.suppress(RuntimeError):
                self.gloo.recv([torch.empty(1)], self.peer, 1).wait(timedelta(milliseconds=1))

        def abort_hccl_comm(self, reason):
            if self.work is not None and not self.work.completed:
                runtime.violate("HCCL cannot abort: destroying a communicator waits for its transfer, with the GIL")
            self.abort()

    return Backend


class Work:
    """Runs behind the current stream. Like the real thing, it never completes if the peer dies."""

    def __init__(self, runtime, tensor, post):
        runtime.counts.update(p2p=1, p2p_bytes=tensor.nbytes)
        stream = runtime.current_stream(tensor.block.index)
        self.in_flight = runtime.transfers[stream.device_index]
        if stream.task_queue is not None:
            runtime.violate("a send or receive would wait for its peer in the task queue, ahead of the user's work")
        if runtime.vendor == "npu" and self.in_flight:
            runtime.violate("two transfers on a card may share a stream, on which crossed ones would deadlock")
        self.in_flight.add(self)
        stream.run_to(stream.queued)
        self.completed = False
        self.thread = threading.Thread(target=self._run, args=(post(),), daemon=True)
        self.thread.start()

    def _run(self, work):
        with contextlib.suppress(RuntimeError):
            try:
                work.wait()
            finally:
                self.in_flight.discard(self)
            self.completed = True

    def is_completed(self):
        return self.completed

    def wait(self):
        self.thread.join()
