"""The CPU as a veRL platform. Ray is told that it has GPUs, which serve only to place the ranks."""

import contextlib
import functools
import types
from collections.abc import Callable
from typing import Any

import psutil
import torch
import torch.distributed as dist
from verl.plugin.platform.platform_base import PlatformBase
from verl.plugin.platform.platform_manager import PlatformRegistry


def _returns(value: Any = None) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


def _free_and_total(*_: Any) -> tuple[int, int]:
    memory = psutil.virtual_memory()
    return memory.available, memory.total


# What veRL expects of torch.cuda, most of which torch.cpu lacks.
_TORCH_DEVICE = types.SimpleNamespace(
    is_available=_returns(True),
    device_count=_returns(1),
    get_device_name=_returns("CPU"),
    set_device=_returns(),
    synchronize=_returns(),
    empty_cache=_returns(),
    memory_allocated=_returns(0),
    memory_reserved=_returns(0),
    max_memory_allocated=_returns(0),
    max_memory_reserved=_returns(0),
    mem_get_info=_free_and_total,
    get_rng_state=torch.get_rng_state,
    set_rng_state=torch.set_rng_state,
)


@PlatformRegistry.register("cpu")
class Cpu(PlatformBase):
    device_name = "cpu"
    vendor_name = "generic"
    device_module = _TORCH_DEVICE

    is_available = _returns(True)
    current_device = _returns("cpu")  # not an index: veRL passes it to Tensor.to
    device_count = _returns(1)
    get_device_capability = _returns((None, None))
    communication_backend_name = _returns("gloo")
    visible_devices_envvar = _returns("CUDA_VISIBLE_DEVICES")
    ray_resource_name = _returns("GPU")  # veRL counts only GPU and NPU
    ray_noset_envvars = _returns([])
    is_ipc_supported = _returns(False)
    nvtx_range = _returns(contextlib.nullcontext())
    manual_seed = manual_seed_all = staticmethod(torch.manual_seed)
    set_device = synchronize = empty_cache = set_allocator_settings = _returns()
    profiler_start = profiler_stop = cudart = _returns()


_init_process_group = dist.init_process_group


@functools.wraps(_init_process_group)
def _init_with_gloo_once(backend: str | None = None, *args: Any, **kwargs: Any) -> None:
    """veRL names a backend for the CPU and one for the device. torch refuses the same device twice."""
    _init_process_group("gloo" if backend == "cpu:gloo,cpu:gloo" else backend, *args, **kwargs)


dist.init_process_group = _init_with_gloo_once

# The reference policy is always offloaded to pinned memory, which torch cannot make without an accelerator.
torch.Tensor.pin_memory = lambda self, *args, **kwargs: self
