"""The client's channel, as one handle uses it. Its requests reach its stream, and no later one of its name."""

from __future__ import annotations

from collections.abc import Awaitable
from typing import Any

from streamq.client.connection.channel import Channel, Opened
from streamq.client.connection.link import Link
from streamq.errors import StreamqError
from streamq.protocol import messages as p


class StreamChannel:
    def __init__(self, channel: Channel, opened: Opened) -> None:
        self.opened = opened
        self.loop = channel.loop
        self.request = channel.request
        self.new_id = channel.new_id
        self.withdraw = channel.withdraw
        self.inbox = channel.inbox
        self._channel = channel

    @property
    def link(self) -> Link:
        return self._channel.link

    @property
    def connected(self) -> bool:
        return self._channel.connected

    @property
    def failure(self) -> StreamqError | None:
        return self._channel.failure

    def check(self) -> None:
        self._channel.check(self.opened)

    def check_open(self) -> None:
        self._channel.check_open(self.opened)

    def call(self, message: p.Call) -> Awaitable[Any]:
        self.check_open()
        if hasattr(message, "stream") and not message.stream_id:
            message.stream_id = self.opened.id
        return self._channel.call(message)
