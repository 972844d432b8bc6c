"""NCCL and HCCL, played by gloo on loopback."""

import contextlib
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
            gloo = dist.ProcessGroupGloo._Options()
            gloo._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
            gloo._timeout = timedelta(seconds=60)
            self.gloo, self.peer = dist.ProcessGroupGloo(store, rank, size, gloo), 1 - rank

        def send(self, tensors, peer, tag):
            return Work(runtime, tensors[0], lambda: self.gloo.send([tensors[0].host], peer, 0))

        def recv(self, tensors, peer, tag):
            return Work(runtime, tensors[0], lambda: self.gloo.recv([tensors[0].host], peer, 0))

        def abort(self, reason=None):
            with contextlib.suppress(RuntimeError):
                self.gloo.recv([torch.empty(1)], self.peer, 1).wait(timedelta(milliseconds=1))

        abort_hccl_comm = abort

    return Backend


class Work:
    """Runs behind the current stream. Like the real thing, it never completes if the peer dies."""

    def __init__(self, runtime, tensor, post):
        runtime.counts.update(p2p=1, p2p_bytes=tensor.nbytes)
        stream = runtime.current_stream(tensor.block.index)
        stream.run_to(stream.queued)
        self.completed = False
        self.thread = threading.Thread(target=self._run, args=(post(),), daemon=True)
        self.thread.start()

    def _run(self, work):
        with contextlib.suppress(RuntimeError):
            work.wait()
            self.completed = True

    def is_completed(self):
        return self.completed

    def wait(self):
        self.thread.join()
