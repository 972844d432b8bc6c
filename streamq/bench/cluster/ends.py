"""What a system does at each end of the link. The same class is made on both hosts."""

import os
import socket
import threading
import time
from abc import abstractmethod
from contextlib import AsyncExitStack
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

import streamq
from streamq.bench import data, machine
from streamq.bench.data import BATCH_SIZE
from streamq.bench.drivers import Buffer, Queue, Store
from streamq.bench.systems import (
    DROP_IN,
    RAW_SOCKET,
    STREAMQ,
    SYSTEMS,
    TRANSFER_QUEUE,
    TRANSFER_QUEUE_SHARDED,
    UNENCRYPTED,
)
from streamq.bench.systems.copies import CopiedSamples
from streamq.bench.systems.streamq import Landing, Rollouts, Samples, host_slot

LABELS = {
    "streamq": STREAMQ,
    "unencrypted": UNENCRYPTED,
    "drop_in": DROP_IN,
    "transferqueue": TRANSFER_QUEUE,
    "transferqueue_sharded": TRANSFER_QUEUE_SHARDED,
    "socket": RAW_SOCKET,
}
_MEMORY = "1GiB"


class Options(NamedTuple):
    device: str
    fabric: str | None
    with_store: bool  # streamq on the near host


def end_of(system: str, options: Options) -> "End":
    if system.startswith("transferqueue"):
        os.environ.update(SYSTEMS[system].environment)
        return TransferQueue(options, 2 if system.endswith("sharded") else 1)
    return {"streamq": Streamq, "unencrypted": Unencrypted, "drop_in": DropIn, "socket": RawSocket}[system](options)


class End(Store):
    """Its `get` reads onto the reader's device, and its `delete` is called by whoever put."""

    meta: Any = None  # what `get` needs of the last `put`, besides the keys. Handing it to the reader is not timed.

    def __init__(self, options: Options) -> None:
        self.options = options

    @abstractmethod
    async def serve(self, stack: AsyncExitStack, ip: str) -> Any:
        """Start the servers on the far host. Gives what `attach` needs."""

    @abstractmethod
    async def attach(self, stack: AsyncExitStack, contact: Any) -> None: ...

    async def begin(self, table: data.Table) -> None:
        """Get ready to put or to read this table."""

    async def cpu_s(self) -> float:
        """Of this end's processes. TransferQueue's servers are Ray's, and are not counted."""
        return time.process_time()

    async def queue(self, stack: AsyncExitStack, batches_held: int) -> Queue:
        """A producer holds no batches."""
        raise NotImplementedError

    @abstractmethod
    def buffer(self, room_bytes: int) -> Buffer:
        """Not yet open."""


class Streamq(End, Landing):
    _ENCRYPT = True
    _node_pid: int | None = None

    async def serve(self, stack: AsyncExitStack, ip: str) -> str:
        await self._start(stack, listen=f"tcp://{ip}:0")
        return self.client.address

    async def attach(self, stack: AsyncExitStack, contact: str) -> None:
        if self.options.with_store:
            await self._start(stack, join=contact)
        else:
            paths = ["fabric" if self.options.fabric else "tcp"]
            await self._open(stack, streamq.connect(contact, paths=paths, fabric=self.options.fabric))

    async def cpu_s(self) -> float:
        return time.process_time() + (machine.cpu_s(self._node_pid) if self._node_pid else 0)

    async def _start(self, stack: AsyncExitStack, **role: Any) -> None:
        await self._open(
            stack, streamq.start(memory=_MEMORY, fabric=self.options.fabric, encrypt=self._ENCRYPT, **role)
        )
        self._node_pid = [*(await self.client.stats())["cluster"]["nodes"].values()][-1]["pid"]

    async def _open(self, stack: AsyncExitStack, opening: Any) -> None:
        self.client = await stack.enter_async_context(opening)
        self._stream = await self.client.stream("table", keep=True)

    async def begin(self, table: data.Table) -> None:
        self._slot = host_slot(table.values.nbytes).to(self.options.device)

    async def queue(self, stack: AsyncExitStack, batches_held: int) -> Queue:
        queue = Rollouts(self.client, BATCH_SIZE, batches_held, name="rollouts")
        await queue.open(stack)
        return queue

    def buffer(self, room_bytes: int) -> Buffer:
        return Samples(self.client, room_bytes)


class Unencrypted(Streamq):
    _ENCRYPT = False


class DropIn(Streamq):
    """Only for the sample workloads. On each host it attaches to the node there, as it does on Ray."""

    async def _open(self, stack: AsyncExitStack, opening: Any) -> None:
        from streamq.bench.systems import drop_in
        from streamq.compat import transfer_queue as tq

        self._buffer = partial(drop_in.DropInBuffer, tq)
        self.client = await stack.enter_async_context(opening)
        tq.init({"backend": {"StreamQ": {"address": self.client.address, "job": "bench"}}})
        stack.callback(tq.close)

    def buffer(self, room_bytes: int) -> Buffer:
        return self._buffer(room_bytes)


class TransferQueue(End):
    """Ray has one node, the far host, so the controller and the storage are there. A client needs no Ray."""

    def __init__(self, options: Options, units: int) -> None:
        super().__init__(options)
        from streamq.bench.systems import transferqueue

        self._module, self._units = transferqueue, units

    async def serve(self, stack: AsyncExitStack, ip: str) -> Any:
        backend = {"SimpleStorage": {"num_data_storage_units": self._units}}
        self._use(await stack.enter_async_context(self._module.start(backend, _node_ip_address=ip)))
        return self._module.contact()

    async def attach(self, stack: AsyncExitStack, contact: Any) -> None:
        self._use(self._module.client_of(contact))

    def _use(self, client: Any) -> None:
        self.client, self._store = client, self._module.TransferQueueStore(client, {})

    async def put(self, keys: list[str], columns: data.Columns) -> None:
        await self._store.put(keys, columns)
        self.meta = self._store.meta

    async def get(self, keys: list[str]) -> Any:
        """It allocates its own buffers."""
        batch = await self.client.async_get_data(self.meta)
        return batch if self.options.device == "cpu" else {n: c.to(self.options.device) for n, c in batch.items()}

    def rows(self, batch: Any) -> data.Rows:
        return self._store.rows(batch)

    async def delete(self, keys: list[str]) -> None:
        await self._store.delete(keys)

    async def queue(self, stack: AsyncExitStack, batches_held: int) -> Queue:
        return self._module.TransferQueueQueue(self.client, BATCH_SIZE, batches_held)

    def buffer(self, room_bytes: int) -> Buffer:
        return self._module.TransferQueueBuffer(self.client, room_bytes)


class RawSocket(End):
    """One blocking connection: the reader asks, and the bytes come from where they lie, straight into a warm buffer."""

    async def serve(self, stack: AsyncExitStack, ip: str) -> tuple[str, int]:
        listener = stack.enter_context(socket.create_server((ip, 0)))
        threading.Thread(target=self._send, args=(listener,), daemon=True).start()
        return listener.getsockname()

    def _send(self, listener: socket.socket) -> None:
        with listener.accept()[0] as sock:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while asked := sock.recv(8, socket.MSG_WAITALL):
                sock.sendall(self.memory[: int.from_bytes(asked, "big")])

    async def attach(self, stack: AsyncExitStack, contact: tuple[str, int]) -> None:
        self._socket = stack.enter_context(socket.create_connection(contact))
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    async def begin(self, table: data.Table) -> None:
        self._table, nbytes = table, table.values.nbytes
        self._slot = host_slot(nbytes).to(self.options.device)[:nbytes]
        self._staging = self._slot if self._slot.is_cpu else torch.ones(nbytes, dtype=torch.uint8, pin_memory=True)

    async def put(self, keys: list[str], columns: data.Columns) -> None:
        self.memory = self._table.values.data.cast("B")

    async def delete(self, keys: list[str]) -> None:
        del self.memory

    async def get(self, keys: list[str]) -> None:
        self.receive(self._staging.numpy().data)
        if not self._slot.is_cpu:
            self._slot.copy_(self._staging, non_blocking=True)

    def receive(self, rest: memoryview) -> None:
        self._socket.sendall(len(rest).to_bytes(8, "big"))
        while rest:
            if not (count := self._socket.recv_into(rest, 0, socket.MSG_WAITALL)):
                raise ConnectionResetError
            rest = rest[count:]

    def buffer(self, room_bytes: int) -> Buffer:
        return SentSamples(self, room_bytes)

    def rows(self, batch: None) -> data.Rows:
        landed = self._slot.cpu().numpy().view(np.float32).reshape(self._table.values.shape)
        return dict(zip(self._table.columns, landed, strict=True))


class SentSamples(CopiedSamples):
    """A plain copy into the far host's memory, and from there through the raw socket."""

    async def open(self, stack: AsyncExitStack) -> None:
        await super().open(stack)
        self.client.memory = self.stored.memory.data

    def move(self, nbytes: int) -> None:
        self.client.receive(self.landed[:nbytes].data)
