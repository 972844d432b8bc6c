"""Mooncake over HIXL on an Atlas A2 or A3, with HIXL's documented rules. It opens no socket.

The engines of a host find each other in the folder that HIXL_STANDIN names, and read each other through pipes there.
"""

import ctypes
import json
import os
import pickle
import sys
import threading
import types
from pathlib import Path

_FOLDER = Path(os.environ["HIXL_STANDIN"])
_ALIGN = 2 << 20

if "tests.standin" not in sys.modules:  # a node, which opens a card through CANN alone
    _load, _cann = ctypes.CDLL, types.SimpleNamespace(aclInit=lambda _: 0, aclrtSetDevice=lambda _: 0)
    ctypes.CDLL = lambda name, *args, **kwargs: _cann if name == "libascendcl.so" else _load(name, *args, **kwargs)


def _broken(rule):
    print(f"rules were broken: {rule}", file=sys.stderr, flush=True)
    return -1


def _block_at(address):
    memory = sys.modules.get("tests.standin.memory")
    return memory and memory.block_at(address)


def _in_host_memory(address):
    block = _block_at(address)
    return address if block is None else block.memory.data_ptr() + address - block.address


def _serve(port):
    """The other end of a read. An empty request stops it."""
    while request := (_FOLDER / f"{port}.requests").read_bytes():
        ranges = pickle.loads(request)
        data = [ctypes.string_at(_in_host_memory(address), nbytes) for address, nbytes in ranges]
        (_FOLDER / f"{port}.replies").write_bytes(pickle.dumps(data))


class TransferEngine:
    port = None

    def initialize(self, name, metadata, protocol, nics):
        self.pool = os.environ.get("ASCEND_BUFFER_POOL", "0:0") != "0:0"
        # Left to itself, Mooncake picks the newer of HIXL's two engines, which has no buffer pool.
        if self.pool and (os.environ.get("ASCEND_LOCAL_COMM_RES") != "" or "ASCEND_USE_ASYNC_TRANSFER" in os.environ):
            return _broken("the buffer pool works only with HIXL's communicator engine, and only synchronously")
        resources = json.loads(os.environ.get("ASCEND_GLOBAL_RESOURCE_CONFIG", "{}"))
        port = int(resources.get("comm_resource_config.listen_port", 16666))
        try:
            os.mkfifo(_FOLDER / f"{port}.requests")
        except FileExistsError:
            return _broken("each engine on a card needs a port of its own")
        os.mkfifo(_FOLDER / f"{port}.replies")
        self.port, self.on_card, self.linked, self.lock = port, {}, False, threading.Lock()
        threading.Thread(target=_serve, args=(port,), daemon=True).start()
        return 0

    def __del__(self):
        if self.port is not None:
            (_FOLDER / f"{self.port}.requests").write_bytes(b"")
            for path in _FOLDER.glob(f"{self.port}.*"):
                path.unlink()

    def get_rpc_port(self):
        return self.port

    def register_memory(self, address, nbytes):
        if _block_at(address) is None:  # with a buffer pool, Mooncake keeps host memory from HIXL
            return 0 if self.pool else _broken("host memory must come from aclrtMallocHost")
        if address % _ALIGN:
            return _broken("HCCS needs a card's memory aligned to 2 MiB")
        if self.linked or (_FOLDER / f"{self.port}.linked").exists():
            return _broken("memory that is registered after connecting is out of reach")
        self.on_card[address] = address + nbytes
        return 0

    def unregister_memory(self, address):
        """Mooncake first ends the links that it made, but not those that peers made."""
        if self.on_card.pop(address, None):
            self.linked = False
            if (_FOLDER / f"{self.port}.linked").exists():
                return _broken("memory was deregistered while a peer was connected")
        return 0

    def batch_transfer_sync_read(self, peer, here, there, lengths):
        port = peer.rpartition(":")[2]
        for address, nbytes in zip(here, lengths, strict=True):
            if _block_at(address) and not any(a <= address <= b - nbytes for a, b in self.on_card.items()):
                return _broken("a card's memory that is not registered is taken for the host's")
        with self.lock:
            self.linked = True
            (_FOLDER / f"{port}.linked").touch()
            (_FOLDER / f"{port}.requests").write_bytes(pickle.dumps(list(zip(there, lengths, strict=True))))
            data = pickle.loads((_FOLDER / f"{port}.replies").read_bytes())
        for address, some in zip(here, data, strict=True):
            ctypes.memmove(_in_host_memory(address), some, len(some))
        return 0
