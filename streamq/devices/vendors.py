"""Everything in which the vendors differ. Their modules are looked up at each use, so none is imported early."""

from __future__ import annotations

import ctypes
import importlib
import os
import platform
import re
import sys
from abc import ABC, abstractmethod
from typing import Any

import torch

from streamq.errors import DeviceError

_TORCH = str(torch.__version__).partition("+")[0]


class Vendor(ABC):
    kind: str
    visible_variable: str
    watchdog_variable: str
    backend_name: str
    remedy: str
    pinning_remedy: str
    ipc_remedy: str
    # The methods of `torch.UntypedStorage` behind device IPC.
    ipc_share: str
    ipc_open: str
    ipc_release: str
    # Whether ordinary streams launch through one queue for each card, which discards work after a failure.
    has_task_queue = False
    # Whether a send or receive can be aborted. If not, links take turns on a card, and are off until verified.
    aborts_transfers = True

    @abstractmethod
    def load(self) -> Any:
        """The module with this vendor's streams and events."""

    @abstractmethod
    def in_use(self) -> bool:
        """Whether this process may have tensors on such a card. It is asked for every put."""

    @abstractmethod
    def versions(self) -> dict[str, str]: ...

    @abstractmethod
    def side_stream(self, index: int) -> Any:
        """A stream whose work is launched by the calling thread."""

    @abstractmethod
    def register(self, address: int, nbytes: int) -> bool: ...

    @abstractmethod
    def is_pinned(self, tensor: torch.Tensor) -> bool: ...

    @abstractmethod
    def unregister(self, address: int) -> bool: ...

    @abstractmethod
    def has_backend(self) -> bool: ...

    @abstractmethod
    def backend(self, store: Any, rank: int, name: str, timeout: Any) -> Any:
        """A two-rank collective backend that belongs to no process group."""

    @abstractmethod
    def abort(self, backend: Any) -> None: ...

    def backend_obstacle(self) -> str | None:
        """Why a backend of this process could not stay out of the user's process groups."""
        return None

    def private_format(self, tensor: torch.Tensor) -> str | None:
        """The name of the tensor's format, if its bytes are not laid out as its strides say."""
        return None


class Cuda(Vendor):
    kind = "cuda"
    visible_variable = "CUDA_VISIBLE_DEVICES"
    watchdog_variable = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
    backend_name = "NCCL"
    remedy = "install a CUDA build of torch and the NVIDIA driver"
    pinning_remedy = "raise the locked-memory limit, and check that the container's runtime allows cudaHostRegister"
    ipc_remedy = "use torch's native allocator, and give containers `--ipc=host --pid=host`"
    ipc_share, ipc_open, ipc_release = "_share_cuda_", "_new_shared_cuda", "_release_ipc_counter_cuda"
    _PORTABLE = 1

    def load(self) -> Any:
        return torch.cuda

    def in_use(self) -> bool:
        return bool(torch.cuda.is_initialized())

    def versions(self) -> dict[str, str]:
        return {"CUDA": str(torch.version.cuda)}

    def side_stream(self, index: int) -> Any:
        return self.load().Stream(index)

    def is_pinned(self, tensor: torch.Tensor) -> bool:
        return tensor.is_pinned()

    def register(self, address: int, nbytes: int) -> bool:
        return int(self.load().cudart().cudaHostRegister(address, nbytes, self._PORTABLE)) == 0

    def unregister(self, address: int) -> bool:
        return int(self.load().cudart().cudaHostUnregister(address)) == 0

    def has_backend(self) -> bool:
        return hasattr(torch.distributed, "ProcessGroupNCCL")

    def backend(self, store: Any, rank: int, name: str, timeout: Any) -> Any:
        nccl: Any = torch.distributed.ProcessGroupNCCL
        options = nccl.Options()
        options._timeout = timeout
        return nccl(store, rank, 2, options)

    def abort(self, backend: Any) -> None:
        (backend.abort if hasattr(backend, "abort") else backend._abort)()


class Npu(Vendor):
    kind = "npu"
    visible_variable = "ASCEND_RT_VISIBLE_DEVICES"
    watchdog_variable = "HCCL_ASYNC_ERROR_HANDLING"
    backend_name = "HCCL"
    # Each torch-npu requires one release of torch. With both named, pip cannot replace torch to suit another.
    remedy = f"install CANN, and then `pip install torch=={_TORCH} 'torch-npu=={_TORCH}.*'`"
    pinning_remedy = "use Linux 5.11, driver 25.5 and CANN 8.5 or later"
    ipc_remedy = "use HDK 25.3.RC1 and CANN 8.3.RC1 or later; the 950DT has no device IPC"
    ipc_share, ipc_open, ipc_release = "_share_npu_", "_new_shared_npu", "_release_ipc_counter_npu"
    has_task_queue, aborts_transfers = True, False
    _PINNED, _ON_HOST = 0x10000000, 0
    _BASE_FORMATS = (0, 1, 2, 30)  # NCHW, NHWC, ND, NCDHW

    def load(self) -> Any:
        return self._package().npu

    def in_use(self) -> bool:
        npu = getattr(sys.modules.get("torch_npu"), "npu", None)  # `import torch` alone imports it
        return npu is not None and bool(npu.is_initialized())

    def versions(self) -> dict[str, str]:
        version_of = self.load().utils.get_cann_version
        return {"torch_npu": self._package().__version__, "CANN": version_of("CANN"), "driver": version_of("DRIVER")}

    def side_stream(self, index: int) -> Any:
        # It bypasses the task queue: its work is never discarded, holds up none of the user's, and cannot take the
        # error that the queue raises only once.
        return self.load().SyncLaunchStream(index)

    def is_pinned(self, tensor: torch.Tensor) -> bool:
        # torch_npu's copies ask CANN, but up to 2.9 its `is_pinned` knows only its own allocations.
        attributes = (ctypes.c_int32 * 16)(0, -1)  # an `aclrtPtrAttributes`, whose second word is the kind of place
        found = _call_cann("aclrtPointerGetAttributes", ctypes.c_void_p(tensor.data_ptr()), attributes)
        return found and attributes[1] == self._ON_HOST

    def register(self, address: int, nbytes: int) -> bool:
        # Up to Linux 5.10 the driver pins only memory that it allocated.
        arguments = ctypes.c_void_p(address), ctypes.c_uint64(nbytes), ctypes.c_uint32(self._PINNED)
        return _kernel() > (5, 10) and _call_cann("aclrtHostRegisterV2", *arguments)

    def unregister(self, address: int) -> bool:
        return _call_cann("aclrtHostUnregister", ctypes.c_void_p(address))

    def has_backend(self) -> bool:
        return hasattr(getattr(self._package()._C, "_distributed_c10d", None), "ProcessGroupHCCL")

    def backend(self, store: Any, rank: int, name: str, timeout: Any) -> Any:
        hccl = self._package()._C._distributed_c10d.ProcessGroupHCCL
        options = hccl.Options()
        options._timeout, options.group_id = timeout, name
        options.global_ranks_in_group = [0, 1]  # a group with none takes the place of the user's global one
        return hccl(store, rank, 2, options)

    def abort(self, backend: Any) -> None:
        backend.abort_hccl_comm("streamq closed the link")

    def backend_obstacle(self) -> str | None:
        for variable in ("RANK_TABLE_FILE", "ROOTINFO_SUBCOMM_ENABLE"):
            if os.environ.get(variable, "") not in ("", "0"):
                return f"under {variable}, HCCL would join the job's ranks 0 and 1 instead of the link's ends"
        return None

    def private_format(self, tensor: torch.Tensor) -> str | None:
        found = self._package().get_npu_format(tensor)
        return None if int(found) in self._BASE_FORMATS else str(found)

    def _package(self) -> Any:
        try:
            return importlib.import_module("torch_npu")
        except (ImportError, OSError, RuntimeError) as error:
            raise DeviceError(f"no npu device is available ({error}): {self.remedy}") from error


def _call_cann(name: str, *arguments: Any) -> bool:
    """Whether the call succeeded. Most torch_npu releases bind none of these, and an old CANN lacks them."""
    function = getattr(ctypes.CDLL("libascendcl.so"), name, None)
    return function is not None and function(*arguments) == 0


def _kernel() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", platform.release())[:2]))


VENDORS: dict[str, Vendor] = {vendor.kind: vendor for vendor in (Npu(), Cuda())}
_npu_in_use, _cuda_in_use = (vendor.in_use for vendor in VENDORS.values())


def cards_in_use() -> bool:
    return _npu_in_use() or _cuda_in_use()
