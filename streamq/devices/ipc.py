"""Device memory shared between the processes of one host.

torch counts one importer per export, and holds the memory for good if that one dies or a second one comes. So the
owner settles the count at once and importers get none: a block lives exactly as long as its owner references it.
"""

from __future__ import annotations

import secrets
import threading
import weakref
from typing import Any, TypeAlias

import torch

from streamq.devices.device import Device, Stream
from streamq.errors import DeviceError

Handle: TypeAlias = dict[str, Any]  # of str, bytes and int; whoever has it can read and write the block

_NO_COUNTER = b"/streamq-no-counter"  # torch takes a missing counter file for an owner that has exited
# By token. A runtime cannot map its own process's export, and torch maps a block once, for the first card that asks.
_in_reach: weakref.WeakValueDictionary[str, torch.Tensor] = weakref.WeakValueDictionary()
_mapping = threading.Lock()


def export_block(device: Device, block: torch.Tensor, stream: Stream) -> Handle:
    """Describe a block, once, for any number of importers. Keep `block` itself until they have closed it.

    The handle orders nothing: wait for a write's event before telling an importer to read. `stream` is a side stream
    that torch may synchronise.
    """
    flat = device.check_slot(block)
    if not flat.numel():
        raise DeviceError("an empty block cannot be exported")
    storage, vendor = flat.untyped_storage(), device.vendor
    try:
        with device.on(stream):
            _, memory, size, offset, counter, position, event, _ = getattr(storage, vendor.ipc_share)()
        getattr(torch.UntypedStorage, vendor.ipc_release)(counter, position)
    except (AttributeError, RuntimeError) as error:
        raise DeviceError(f"{device} cannot export this block by IPC: {error}") from error
    token = secrets.token_hex(16)
    _in_reach[token] = block
    return {
        "token": token,
        "kind": vendor.kind,
        "card": device.identity,
        "memory": memory,
        "size": size,
        "offset": offset,
        "event": event or b"",
        "start": flat.storage_offset(),
        "nbytes": flat.numel(),
    }


class SharedBlock:
    """An imported block, as a flat uint8 `tensor`."""

    def __init__(self, device: Device, tensor: torch.Tensor, stream: Stream) -> None:
        self.tensor = tensor
        self._device, self._stream = device, stream

    def close(self) -> None:
        """Unmap the block, once copies are done and views dropped. This can block: call it in a worker thread."""
        self._device.bind()
        with self._device.on(self._stream):  # torch synchronises whichever stream is current
            self.tensor = torch.empty(0, dtype=torch.uint8)


def import_block(device: Device, handle: Handle, stream: Stream) -> SharedBlock:
    """Map an exported block for `device`, which may be another card than its owner's.

    If the owner dies the bytes are undefined, so check that it is alive after a copy. A block that this process
    has exported, or mapped for another card, comes as it is, on that card.
    """
    try:
        if handle["kind"] != device.vendor.kind:
            raise DeviceError(f"{device} cannot import {handle['kind']} memory")
        with _mapping, device.on(stream):
            if (tensor := _in_reach.get(handle["token"])) is None:
                tensor = _in_reach[handle["token"]] = _map(device, handle)
            elif tensor.dtype is not torch.uint8 or tensor.ndim != 1:
                tensor = tensor.detach().view(-1).view(torch.uint8)
    except (AttributeError, KeyError, RuntimeError, TypeError) as error:
        raise DeviceError(f"{device} cannot import the block; its owner may be gone: {error}") from error
    return SharedBlock(device, tensor, stream)


def _map(device: Device, handle: Handle) -> torch.Tensor:
    storage = getattr(torch.UntypedStorage, device.vendor.ipc_open)(
        device.index, handle["memory"], handle["size"], handle["offset"], _NO_COUNTER, 0, handle["event"], False
    )
    whole = device.allocate(0).set_(storage, 0, (handle["size"],), (1,))
    return whole.narrow(0, handle["start"], handle["nbytes"])
