"""Puts a runtime where torch and torch_npu would have the real one. Every patch is undone by `uninstall`."""

import contextlib
import ctypes
import dataclasses
import functools
import importlib.machinery
import platform
import sys
import types

import pytest
import torch

from tests.standin import memory
from tests.standin.backend import backend_class
from tests.standin.runtime import Event, Runtime, Stream
from tests.standin.tensor import DeviceTensor, copy, fresh

_FACTORIES = ["empty", "empty_strided", "zeros", "ones", "full", "arange", "rand", "randn", "randint", "randperm"]
_LIKES = ["empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like"]
_TorchDevice, _to, _cuda = torch.device, torch.Tensor.to, torch.cuda


def install(vendor, **switches):
    """Give this process two cards of `vendor`, "cuda" or "npu", until the runtime is uninstalled."""
    runtime = Runtime(vendor)
    for name, value in switches.items():
        getattr(runtime, name)
        setattr(runtime, name, value)
    runtime.device = (
        functools.partial(_NpuDevice, "npu") if vendor == "npu" else functools.partial(_TorchDevice, vendor)
    )
    patch = runtime.undo.enter_context(pytest.MonkeyPatch.context())
    api = _api(runtime)
    patch.setattr(torch, vendor, api, raising=False)
    patch.setattr(platform, "release", lambda: runtime.kernel)
    (_patch_npu if vendor == "npu" else _patch_cuda)(runtime, patch, api)
    for name in [*_FACTORIES, *_LIKES, "tensor", "as_tensor"]:
        patch.setattr(torch, name, _factory(runtime, name, getattr(torch, name)))
    # Up to 2.9, torch_npu calls only its own allocations pinned, though it copies from registered ones as it should.
    is_pinned = runtime.pinned_by_torch.__contains__ if vendor == "npu" else runtime.is_pinned
    methods = {
        "to": lambda self, *args, **kwargs: _move(runtime, self, *args, **kwargs),
        vendor: lambda self, device=None, **kwargs: self.to(runtime.device(runtime.index(device)), **kwargs),
        "pin_memory": lambda self: self if self.is_pinned() else runtime.pin(self.clone()),
        "is_pinned": lambda self: self.is_cpu and is_pinned(self.untyped_storage().data_ptr()),
    }
    for name, method in methods.items():
        patch.setattr(torch.Tensor, name, method, raising=False)
    opener = functools.partial(memory.open_shared, runtime)
    for name, function in {"_new_shared": opener, "_release_ipc_counter": memory.release_counter}.items():
        patch.setattr(torch.UntypedStorage, f"{name}_{vendor}", staticmethod(function), raising=False)
    return runtime


def _module(name, **members):
    module = types.ModuleType(name)
    vars(module).update(members, __spec__=importlib.machinery.ModuleSpec(name, None))
    return module


def _api(runtime):
    thread = runtime.thread

    def set_device(device):
        thread.device, thread.bound = runtime.index(device), True

    @contextlib.contextmanager
    def device(device):
        before = thread.device, thread.bound
        set_device(device)
        try:
            yield
        finally:
            thread.device, thread.bound = before

    @contextlib.contextmanager
    def stream(stream):
        runtime.require_bound("a stream was made current")
        before, thread.streams = thread.streams, {**thread.streams, stream.device_index: stream}
        try:
            with device(stream.device_index):
                yield
        finally:
            thread.streams = before

    def set_stream(stream):
        runtime.require_bound("a stream was made current")
        thread.device, thread.streams = stream.device_index, {**thread.streams, stream.device_index: stream}

    def synchronize(device=None):
        runtime.violate("the whole device was synchronised")
        for each in runtime.streams:
            each.run_to(each.queued)

    def properties(device=None):
        uuid = f"{runtime.cards[runtime.index(device)] + 1 if runtime.uuids else 0:08x}-0000-0000-0000-000000000000"
        return types.SimpleNamespace(name="Stand-in", total_memory=runtime.memory_limit, uuid=uuid)

    return _module(
        f"torch.{runtime.vendor}",
        is_available=lambda: bool(runtime.cards),
        is_initialized=lambda: runtime.initialised,
        device_count=lambda: len(runtime.cards),
        current_device=runtime.index,
        current_stream=runtime.current_stream,
        default_stream=lambda device=None: runtime.default_streams[runtime.index(device)],
        memory_allocated=lambda device=None: runtime.used[runtime.index(device)],
        Stream=lambda device=None, priority=0: Stream(runtime, runtime.index(device)),
        Event=lambda enable_timing=False, blocking=False: Event(runtime),
        get_device_properties=properties,
        set_device=set_device,
        set_stream=set_stream,
        device=device,
        stream=stream,
        synchronize=synchronize,
        OutOfMemoryError=_cuda.OutOfMemoryError,
    )


def _patch_cuda(runtime, patch, api):
    api.__getattr__ = functools.partial(getattr, _cuda)
    api.cudart = lambda: types.SimpleNamespace(cudaHostRegister=runtime.register, cudaHostUnregister=runtime.unregister)
    patch.setattr(torch.distributed, "ProcessGroupNCCL", backend_class(runtime), raising=False)


def _patch_npu(runtime, patch, api):
    def format_cast(tensor, format):
        cast = tensor.clone()
        cast.block.format = format
        return cast

    # As in the wheels that veRL names, there is no `npurt`.
    api.SyncLaunchStream = lambda device=None, priority=0: Stream(runtime, runtime.index(device), sync_launch=True)
    api.config = types.SimpleNamespace()
    api.utils = types.SimpleNamespace(get_cann_version=lambda module="CANN": "9.9")
    cann, load = _cann(runtime), ctypes.CDLL
    patch.setattr(ctypes, "CDLL", lambda name, *a, **k: cann if name == "libascendcl.so" else load(name, *a, **k))
    if runtime.verified:
        patch.setattr("streamq.devices.verified._trusted", True, raising=False)
    c10d = types.SimpleNamespace(ProcessGroupHCCL=backend_class(runtime))
    package = _module("torch_npu", npu=api, __version__="2.9.0", _C=types.SimpleNamespace(_distributed_c10d=c10d))
    package.get_npu_format, package.npu_format_cast = lambda tensor: tensor.block.format, format_cast
    patch.setitem(sys.modules, "torch_npu", package)
    patch.setattr(torch, "device", _AnyDevice)


def _cann(runtime):
    """Real C functions, so that an argument of the wrong width is cut short as it would be."""

    def attributes(address, result):
        result[1] = 0 if runtime.is_pinned(address) else 2  # of `location.type`: host, or unregistered
        return 0

    def function(body, *arguments):
        return _untyped(ctypes.CFUNCTYPE(ctypes.c_int, *arguments)(body))

    return types.SimpleNamespace(
        aclrtHostRegisterV2=function(runtime.register, ctypes.c_void_p, ctypes.c_uint64, ctypes.c_uint32),
        aclrtHostUnregister=function(runtime.unregister, ctypes.c_void_p),
        aclrtPointerGetAttributes=function(attributes, ctypes.c_void_p, ctypes.POINTER(ctypes.c_uint32)),
    )


def _untyped(callback):
    function = ctypes.cast(callback, ctypes.CFUNCTYPE(ctypes.c_int))
    function.argtypes, function.callback = None, callback
    return function


@dataclasses.dataclass(frozen=True)
class _NpuDevice:
    """torch can learn a device type, but never forget it, and would then take it for the process's accelerator."""

    type: str
    index: int | None = None

    def __str__(self):
        return "npu" if self.index is None else f"npu:{self.index}"


class _DeviceType(type):
    def __instancecheck__(cls, value):
        return isinstance(value, _TorchDevice | _NpuDevice)

    def __call__(cls, type, index=None):
        kind, _, number = str(type).partition(":")
        if kind == "npu":
            return _NpuDevice(kind, int(number) if number else index)
        return _TorchDevice(type) if index is None else _TorchDevice(type, index)


class _AnyDevice(metaclass=_DeviceType):
    pass


def _card(runtime, device):
    """The index that `device` names, or None if it is not one of the runtime's."""
    if isinstance(device, int) or str(device).partition(":")[0] == runtime.vendor:
        return runtime.index(device)
    return None


def _factory(runtime, name, original):
    @functools.wraps(original)
    def make(*args, device=None, pin_memory=False, **kwargs):
        index = _card(runtime, device)
        if args and isinstance(args[0], DeviceTensor) and device is not None and name in _LIKES:
            args = (args[0].host, *args[1:])
        elif args and isinstance(args[0], torch.Tensor) and device is not None and name == "as_tensor":
            return original(*args, **kwargs).to(device)
        if index is None:
            tensor = original(*args, device=device, **kwargs)
            return runtime.pin(tensor) if pin_memory else tensor
        wants_grad = kwargs.pop("requires_grad", False)
        host = original(*args, device="cpu", **kwargs)
        if name.endswith("tensor"):
            return host.to(device).requires_grad_(wants_grad)
        if initialised := not name.startswith("empty"):
            runtime.launch()
        return fresh(runtime, index, host, initialised).requires_grad_(wants_grad)

    return make


def _move(runtime, tensor, *args, **kwargs):
    """`Tensor.to`: a cast where the tensor is, then a copy."""
    if args and isinstance(args[0], torch.Tensor):
        args = (args[0].device, args[0].dtype, *args[1:])
    if args and isinstance(args[0], torch.dtype):
        args = (None, *args)
    options = dict(zip(("device", "dtype", "non_blocking", "copy"), args, strict=False), **kwargs)
    device = options.pop("device", None)
    here = tensor.block.index if isinstance(tensor, DeviceTensor) else None
    there = here if device is None else _card(runtime, device)
    if here is None and there is None:
        return _to(tensor, device=device, **options)
    if runtime.vendor == "npu" and here is not None and options.get("dtype") == torch.float64 != tensor.dtype:
        options["dtype"] = torch.float32
    tensor = _to(tensor, **options)
    if there == here:
        return tensor
    host, non_blocking = torch.empty(tensor.shape, dtype=tensor.dtype), options.get("non_blocking", False)
    if there is not None:
        return copy(fresh(runtime, there, host), tensor.detach(), non_blocking)
    return copy(runtime.pin(host) if non_blocking else host, tensor.detach(), non_blocking)
