"""What one client's streams share."""

from __future__ import annotations

import weakref

from streamq.client.connection.channel import Channel
from streamq.client.consume.cursor import Cursor
from streamq.client.read.land import Reader
from streamq.client.write.packer import Packer
from streamq.client.write.slab import Slab
from streamq.paths.router import Router
from streamq.units.values import ValueCodec


class Context:
    def __init__(self, channel: Channel, router: Router, allow_pickle: bool, hbm_bytes: int) -> None:
        self.channel = channel
        self.codec = ValueCodec(allow_pickle)
        self.reader = Reader(router, self.codec)
        self.packer = Packer(router.lanes, self.reader.bulk, hbm_bytes, router.fabric)
        self.slab = Slab(channel)
        self.cursors: weakref.WeakSet[Cursor] = weakref.WeakSet()

    def release(self) -> None:
        """Blocking, if a card was used."""
        try:
            self.reader.closing.set_result(None)
            self.reader.threads.shutdown()
            self.packer.close()
        finally:
            self.reader.router.close()
            self.reader.bulk.close()
            self.reader.pool.clear()
