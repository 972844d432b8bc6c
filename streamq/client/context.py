"""What one client's streams share."""

from __future__ import annotations

import weakref

from streamq.client.channel import Channel
from streamq.client.cursor import Cursor
from streamq.client.landing import Reader
from streamq.client.slab import Slab
from streamq.paths.router import Router
from streamq.units.values import ValueCodec


class Context:
    def __init__(self, channel: Channel, router: Router, allow_pickle: bool) -> None:
        self.channel = channel
        self.codec = ValueCodec(allow_pickle)
        self.reader = Reader(router, self.codec)
        self.slab = Slab(channel)
        self.cursors: weakref.WeakSet[Cursor] = weakref.WeakSet()
