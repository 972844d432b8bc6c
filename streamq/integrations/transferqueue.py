"""streamq as a storage backend of TransferQueue itself. Importing this module registers `storage_backend: StreamQ`.

Only the process that first calls `transfer_queue.init` has to import it. TransferQueue's controller keeps the rows'
indexes, readiness and tags, and streamq holds their fields, by index.
"""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import Any

import transfer_queue
from tensordict import TensorDict

from streamq.compat import switch
from streamq.compat.attachment import Attachment
from streamq.compat.settings import BACKEND, Settings, read_settings
from streamq.compat.tensordicts import Parser, from_tensordict, to_tensordict
from streamq.errors import SampleNotFound

if transfer_queue.__name__ == switch.DROP_IN:
    raise ImportError("storage_backend: StreamQ is for TransferQueue itself: run this job without `streamq run`")

from transfer_queue import BatchMeta, StorageKeyNotFoundError
from transfer_queue.metadata import extract_field_schema
from transfer_queue.storage.bootstrap import StorageBootstrapProvider
from transfer_queue.storage.managers.base import StorageManager, StorageManagerFactory

__all__ = ["StreamQStorageManager"]
_TABLE = "transfer_queue.storage"  # one for all partitions, since an index is unique among them
_started: dict[int, Attachment] = {}  # by process id, until that process's storage manager takes it over


class _Whereabouts:
    """It travels in the config that every client fetches, and unpickling it there imports this module."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings


def _start(conf: Any) -> _Whereabouts:
    settings = read_settings({"backend": conf.backend})
    _started[os.getpid()] = attachment = Attachment(settings, may_start=True)
    conf.backend[BACKEND] = {"whereabouts": (whereabouts := _Whereabouts(settings._replace(job=attachment.job)))}
    return whereabouts


class StreamQStorageManager(StorageManager):  # type: ignore[misc]
    def __init__(self, controller_info: Any, config: Any, zmq_context: Any = None) -> None:
        started = _started.pop(os.getpid(), None)
        self._attachment = started or Attachment(config["whereabouts"].settings, may_start=False)
        self._tables, self._run = self._attachment.tables, self._attachment.bridge.acall
        super().__init__(controller_info, config, zmq_context=zmq_context)

    async def put_data(self, data: TensorDict, metadata: BatchMeta, data_parser: Parser | None = None) -> None:
        if metadata.size:
            values, schema = from_tensordict(data, metadata.size, data_parser), extract_field_schema(data)
            await self._run(self._tables.write(_TABLE, _keys(metadata), values))
            await self.notify_data_update(metadata.partition_ids[0], metadata.global_indexes, schema)

    async def get_data(self, metadata: BatchMeta) -> TensorDict:
        if not metadata.size:
            return TensorDict({}, batch_size=[0])
        try:
            found = await self._run(self._tables.get(_TABLE, _keys(metadata), metadata.field_names, if_common=False))
        except SampleNotFound as error:
            raise StorageKeyNotFoundError(str(error)) from None
        return to_tensordict(*found)

    async def clear_data(self, metadata: BatchMeta) -> None:
        await self._run(self._tables.delete(_TABLE, _keys(metadata)))

    async def save_checkpoint(self, checkpoint_dir: str) -> None:
        await self._run(self._tables.checkpoint(Path(checkpoint_dir, "streamq")))

    async def load_checkpoint(self, checkpoint_dir: str) -> None:
        await self._run(self._tables.restore(Path(checkpoint_dir, "streamq")))

    def close(self) -> None:
        """In the process that started the engine, this stops it."""
        try:
            super().close()
        finally:
            if hasattr(self, "_attachment") and not sys.is_finalizing():  # the base class closes in `__del__`
                self._attachment.close()


def _keys(metadata: BatchMeta) -> list[str]:
    return list(map(str, metadata.global_indexes))


StorageBootstrapProvider.register_provider(BACKEND)(_start)
StorageManagerFactory.register(BACKEND)(StreamQStorageManager)
