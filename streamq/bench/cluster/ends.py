"""What a system does at each end of the link. The same class is made on both hosts."""

import os
import socket
import threading
from abc import ABC, abstractmethod
from contextlib import AsyncExitStack
from typing import Any, NamedTuple

import numpy as np
import torch

import streamq
from streamq.bench import data
from streamq.bench.data import BATCH_SIZE
from streamq.bench.drivers import Queue
from streamq.bench.systems import RAW_SOCKET, STREAMQ, SYSTEMS, TRANSFER_QUEUE, TRANSFER_QUEUE_SHARDED
from streamq.bench.systems.streamq import Rollouts
from streamq.bench.workloads.host import ROLLOUT_BATCHES

LABELS = {
    "streamq": STREAMQ,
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
    return {"streamq": Streamq, "socket": RawSocket}[system](options)


class End(ABC):
    def __init__(self, options: Options) -> None:
        self.options = options

    @abstractmethod
    async def serve(self, stack: AsyncExitStack, ip: str) -> Any:
        """Start the servers on the far host. Gives what `attach` needs."""

    @abstractmethod
    async def attach(self, stack: AsyncExitStack, contact: Any) -> None: ...

    @abstractmethod
    async def put(self, table: data.Table) -> Any:
        """Gives what `get` needs besides the keys. Handing that to the reader is not timed."""

    def make_room(self, nbytes: int) -> None:
        """The reader's buffer, on its device."""
        self.slot = torch.from_numpy(np.ones(nbytes + (1 << 20), np.uint8)).to(self.options.device)

    @abstractmethod
    async def get(self, table: data.Table, handle: Any) -> Any:
        """Reads every field into memory that the reader owns, on its device."""

    def rows(self, batch: Any) -> data.Rows:
        return batch

    @abstractmethod
    async def delete(self, table: data.Table) -> None:
        """By whoever put it."""

    async def producer(self) -> Queue:
        raise NotImplementedError

    async def consumer(self, stack: AsyncExitStack) -> Queue:
        raise NotImplementedError


class Streamq(End):
    async def serve(self, stack: AsyncExitStack, ip: str) -> str:
        await self._open(stack, streamq.start(memory=_MEMORY, listen=f"tcp://{ip}:0", fabric=self.options.fabric))
        return self.client.address

    async def attach(self, stack: AsyncExitStack, contact: str) -> None:
        if self.options.with_store:
            await self._open(stack, streamq.start(memory=_MEMORY, join=contact, fabric=self.options.fabric))
        else:
            paths = ["fabric" if self.options.fabric else "tcp"]
            await self._open(stack, streamq.connect(contact, paths=paths, fabric=self.options.fabric))

    async def _open(self, stack: AsyncExitStack, opening: Any) -> None:
        self.client = await stack.enter_async_context(opening)
        self._table = await self.client.stream("table", keep=True)

    async def put(self, table: data.Table) -> None:
        await self._table.put_many(table.keys, table.columns)

    async def get(self, table: data.Table, handle: None) -> Any:
        return await self._table.get(table.keys, into=self.slot)

    async def delete(self, table: data.Table) -> None:
        await self._table.delete(table.keys)

    async def producer(self) -> Queue:
        queue = Rollouts(self.client, BATCH_SIZE, 0, "rollouts")
        await queue.open_to_put()
        return queue

    async def consumer(self, stack: AsyncExitStack) -> Queue:
        queue = Rollouts(self.client, BATCH_SIZE, ROLLOUT_BATCHES, "rollouts")
        await queue.open(stack)
        return queue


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
        self._client, self._store = client, self._module.TransferQueueStore(client, {})

    async def put(self, table: data.Table) -> Any:
        await self._store.put(table.keys, table.columns)
        return self._store.meta

    def make_room(self, nbytes: int) -> None:
        """It allocates its own."""

    async def get(self, table: data.Table, handle: Any) -> Any:
        batch = await self._client.async_get_data(handle)
        return batch if self.options.device == "cpu" else {n: c.to(self.options.device) for n, c in batch.items()}

    def rows(self, batch: Any) -> data.Rows:
        return self._store.rows(batch)

    async def delete(self, table: data.Table) -> None:
        await self._store.delete(table.keys)

    async def producer(self) -> Queue:
        return self._module.TransferQueueQueue(self._client, BATCH_SIZE, ROLLOUT_BATCHES)

    async def consumer(self, stack: AsyncExitStack) -> Queue:
        return await self.producer()


class RawSocket(End):
    """One blocking connection: a byte asks, and the table comes from where it lies, straight into a warm buffer."""

    async def serve(self, stack: AsyncExitStack, ip: str) -> tuple[str, int]:
        listener = stack.enter_context(socket.create_server((ip, 0)))
        threading.Thread(target=self._send, args=(listener,), daemon=True).start()
        return listener.getsockname()

    def _send(self, listener: socket.socket) -> None:
        with listener.accept()[0] as sock:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while sock.recv(1):
                sock.sendall(self._memory)

    async def attach(self, stack: AsyncExitStack, contact: tuple[str, int]) -> None:
        self._socket = stack.enter_context(socket.create_connection(contact))
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    async def put(self, table: data.Table) -> None:
        self._memory = table.values.data.cast("B")

    async def delete(self, table: data.Table) -> None:
        del self._memory

    def make_room(self, nbytes: int) -> None:
        super().make_room(nbytes)
        on_card = self.slot.device.type != "cpu"
        self._staging = torch.ones(nbytes, dtype=torch.uint8, pin_memory=True) if on_card else self.slot[:nbytes]

    async def get(self, table: data.Table, handle: None) -> Any:
        self._socket.sendall(b"?")
        rest = self._staging.numpy().data
        while rest:
            if not (count := self._socket.recv_into(rest, 0, socket.MSG_WAITALL)):
                raise ConnectionResetError
            rest = rest[count:]
        if self.slot.device.type != "cpu":
            self.slot[: len(self._staging)].copy_(self._staging, non_blocking=True)
        return table

    def rows(self, table: data.Table) -> data.Rows:
        landed = self.slot[: len(self._staging)].cpu().numpy().view(np.float32).reshape(table.values.shape)
        return dict(zip(table.columns, landed, strict=True))
