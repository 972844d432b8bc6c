"""A tensor that claims to be on a card, and whose operations are queued on the current stream."""

import math
from functools import partial, partialmethod

import torch
from torch.utils._pytree import tree_flatten, tree_map

from tests.standin.memory import Block
from tests.standin.runtime import POISON

aten = torch.ops.aten
TENSORS_PER_LAUNCH = {"cuda": 64, "npu": 48}
_NO_NPU_COPY = ("float8", "uint16", "uint32", "uint64")
_INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
_UNINITIALISED = (aten.empty_like, aten.new_empty, aten.new_empty_strided)


class DeviceTensor(torch.Tensor):
    """`host` holds the bytes as they are now, which may be before queued work; `block` is the allocation."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, host, block):
        self = torch.Tensor._make_wrapper_subclass(
            cls, host.shape, strides=host.stride(), storage_offset=host.storage_offset(), dtype=host.dtype, device="cpu"
        )
        self.host, self.block = host, block
        return self

    device = property(lambda self: self.block.runtime.device(self.block.index))
    is_cpu = property(lambda self: False)
    is_cuda = property(lambda self: self.block.runtime.vendor == "cuda")
    is_npu = property(lambda self: self.block.runtime.vendor == "npu")

    def __repr__(self):
        return f"DeviceTensor({tuple(self.shape)}, {self.dtype}, {self.device})"

    def __format__(self, spec):
        return format(self.cpu(), spec)

    def __deepcopy__(self, memo):
        return self.clone()

    def new_tensor(self, data, **options):
        return torch.tensor(data, **{"dtype": self.dtype, "device": self.device, **options})

    def _new(self, name, *args, device=None, **options):
        return getattr(torch, name)(*args, device=device or self.device, **{"dtype": self.dtype, **options})

    new_empty, new_zeros, new_ones, new_full = map(partial(partialmethod, _new), ("empty", "zeros", "ones", "full"))

    def get_device(self):
        return self.block.index

    def data_ptr(self):
        return self.block.address + self.storage_offset() * self.element_size()

    def untyped_storage(self):
        return self.block

    def set_(self, block, offset, size, stride):
        host = torch.empty(0, dtype=self.dtype).set_(block.memory, offset, size, stride)
        fresh = DeviceTensor(host, block)
        torch.utils.swap_tensors(self, fresh)
        return self

    def record_stream(self, stream):
        self.block.recorded.add(stream)

    def cpu(self):
        return self.to("cpu")

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, *, force=False):
        if not force:
            raise TypeError(f"can't convert {self.device} device type tensor to numpy. Use Tensor.cpu() first.")
        return self.detach().cpu().numpy()

    def __reduce_ex__(self, protocol):
        self.block.runtime.violate("a device tensor was pickled")
        return self.cpu().__reduce_ex__(protocol)

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if torch.Tag.inplace_view in func.tags or any(not issubclass(kind, cls) for kind in types):
            raise NotImplementedError(f"the stand-in cannot run {func} on {types}")
        if func is aten.copy_.default:
            return copy(*args, **kwargs)
        if func is aten._foreach_copy_.default:
            return _copy_many(*args, **kwargs)
        if func.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
            return func.decompose(*args, **kwargs)  # these arrive whole only in inference mode
        if func.is_view or func is aten._unsafe_view.default:
            views, block = func(args[0].host, *args[1:], **kwargs), args[0].block
            with torch.inference_mode(args[0].is_inference()):
                return [cls(view, block) for view in views] if isinstance(views, list) else cls(views, block)
        return _kernel(func, args, kwargs)


def fresh(runtime, index, host, initialised=False):
    """Adopt `host` as a new allocation. Its content appears only when the current stream gets there."""
    memory = host.untyped_storage()
    tensor = DeviceTensor(host, Block(runtime, index, memory))
    content = host.clone() if initialised else None
    memory.fill_(POISON)
    queue = tensor.block.stream.task_queue
    if initialised or queue is None or queue.state == "running":  # an allocation alone does not use the task queue
        tensor.block.stream.enqueue(lambda: host.copy_(content) if initialised else memory.fill_(POISON))
    return tensor


def _host(value):
    return value.host if isinstance(value, DeviceTensor) else value


def _kernel(func, args, kwargs):
    tensors = [value for value in tree_flatten((args, kwargs))[0] if isinstance(value, torch.Tensor)]
    blocks = [tensor.block for tensor in tensors if isinstance(tensor, DeviceTensor)]
    runtime, index = blocks[0].runtime, blocks[0].index
    places = {str(tensor.device) for tensor in tensors if tensor.ndim or not tensor.is_cpu}
    if len(places - ({"cpu"} if func.overloadpacket in _INDEXING else set())) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {func} found {sorted(places)}")
    if runtime.vendor == "npu" and func.overloadpacket is aten.index_select and args[0].dtype == torch.uint8:
        runtime.violate("index_select does not take uint8 on an NPU")
    if func.overloadpacket is aten.cat and any(block.format != 2 for block in blocks):
        runtime.violate("what cat makes of a private format is not known")
    host_args, host_kwargs = tree_map(_host, (args, kwargs))
    stream = runtime.current_stream(index)

    def run():
        return func(*host_args, **host_kwargs)

    if func.overloadpacket in _UNINITIALISED:
        return fresh(runtime, index, run())
    runtime.launch(math.ceil(len(args[0]) / TENSORS_PER_LAUNCH[runtime.vendor]) if "::cat" in func.name() else 1)
    if func._schema.is_mutable:
        if func is aten.cat.out and sum(part.numel() for part in args[0]) != kwargs["out"].numel():
            runtime.violate("cat would resize its output")
        stream.enqueue(run, blocks)
        return kwargs.get("out", args[0]) if func._schema.returns else None
    if not _needs_values(func, args, kwargs):
        try:
            return _late(runtime, stream, run, blocks)
        except _StaleInput:
            pass
    stream.synchronize()
    return tree_map(lambda out: fresh(runtime, index, out, True) if isinstance(out, torch.Tensor) else out, run())


class _StaleInput(Exception):
    pass


def _needs_values(func, args, kwargs):
    """Whether the host must see the operands before it can return, which synchronises the stream."""
    if func.overloadpacket is aten.index:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return torch.Tag.data_dependent_output in func.tags or torch.Tag.dynamic_output_shape in func.tags


def _late(runtime, stream, run, blocks):
    """Learn the results' shapes from the bytes as they are, and compute them when the stream gets there."""
    try:
        shapes = run()
    except (IndexError, RuntimeError) as error:  # such as indices that are still poison
        raise _StaleInput from error
    results = tree_map(lambda out: fresh(runtime, stream.device_index, out), shapes)

    def compute():
        for out, value in zip(tree_flatten(shapes)[0], tree_flatten(run())[0], strict=True):
            out.copy_(value)

    stream.enqueue(compute, blocks)
    return results


def copy(target, source, non_blocking=False):
    blocks = [tensor.block for tensor in (source, target) if isinstance(tensor, DeviceTensor)]
    runtime, stream = blocks[0].runtime, blocks[0].runtime.current_stream(blocks[0].index)
    into, out_of = _host(target), _host(source).expand(target.shape)
    if not target.numel():
        return target
    if any(block.released for block in blocks):
        if stream.task_queue is None:
            raise RuntimeError("invalid argument")
        stream.task_queue.fail()
    if any(block.format != 2 for block in blocks) and target.dtype == torch.uint8:
        runtime.violate("raw bytes were copied to or from a private format")
    if runtime.vendor == "npu" and any(name in str(target.dtype) for name in _NO_NPU_COPY):
        runtime.violate(f"copy_ does not take {target.dtype} on an NPU")
    if len(blocks) == 1:
        direction, host = ("h2d", source) if source.is_cpu else ("d2h", target)
        if non_blocking and not runtime.is_pinned(host.data_ptr(), host.nbytes):
            runtime.violate("a non-blocking copy used host memory that is not within one pinned range")
        if non_blocking and (target.dtype != source.dtype or not (into.is_contiguous() and out_of.is_contiguous())):
            runtime.violate("a non-blocking copy is not a direct DMA: it casts, or is not contiguous")
        stream.enqueue(lambda: into.copy_(out_of), blocks, host.data_ptr())
        if not non_blocking:
            stream.synchronize()
    else:
        # Between cards the copy runs on the source's current stream, fenced both ways with the target's.
        other = runtime.current_stream(blocks[1].index)
        direction = "d2d" if other is stream else "p2p"
        if other is not stream:
            stream.wait_stream(other)
        stream.enqueue(lambda: into.copy_(out_of), blocks)
        if other is not stream:
            other.wait_stream(stream)
    runtime.counts.update({direction: 1, f"{direction}_bytes": into.nbytes})
    return target


def _copy_many(targets, sources, non_blocking=False):
    pairs, tensors = list(zip(targets, sources, strict=True)), [*targets, *sources]
    blocks = [tensor.block for tensor in tensors if isinstance(tensor, DeviceTensor)]
    runtime = blocks[0].runtime
    plain = all(a.dtype == b.dtype and a.shape == b.shape and a.is_contiguous() and b.is_contiguous() for a, b in pairs)
    if runtime.vendor == "npu" and (len(pairs) > 4096 or not plain):
        runtime.violate("a batched copy takes at most 4096 contiguous pairs of equal shape and dtype on an NPU")
    if not plain or len(blocks) < len(tensors) or len({block.index for block in blocks}) > 1:
        for target, source in pairs:
            target.copy_(source, non_blocking)
        return
    runtime.launch(math.ceil(len(pairs) / TENSORS_PER_LAUNCH[runtime.vendor]))
    hosts = [(target.host, source.host) for target, source in pairs]
    runtime.current_stream(blocks[0].index).enqueue(lambda: [a.copy_(b) for a, b in hosts], blocks)
