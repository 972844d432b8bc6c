"""Asks an engine for its stats. It maps no memory and loads no torch, so a command starts at once."""

from __future__ import annotations

import contextlib
import os
import select
from typing import Any

from streamq.address import default_address, is_tcp
from streamq.client.connection.link import TICK_S, Endpoint, Link
from streamq.config.sources import configure
from streamq.net.access import key_of
from streamq.protocol import messages as p


def locate(address: str | None, timeout_s: float, **options: Any) -> Endpoint:
    """With no address, it looks where a client would, or else where `serve` would be with the same options."""
    values = configure(**options).values
    address = address or os.environ.get("STREAMQ_ADDRESS") or values.get("join") or values.get("listen")
    address = address or default_address()
    return Endpoint(address, timeout_s, key_of(values.get("token")) if is_tcp(address) else None, maps_arena=False)


def ask(link: Link) -> dict[str, Any]:
    """Blocking."""
    link.send(p.Stats(1))
    poller = select.poll()
    poller.register(link.socket, select.POLLIN)
    while True:
        if not poller.poll(1000 * TICK_S):
            link.tick()
        for notice in link.receive():
            if isinstance(notice, p.Failure):
                raise notice.error()
            if isinstance(notice, p.Reply) and notice.id == 1:
                stats: dict[str, Any] = notice.value
                return stats


def ask_once(endpoint: Endpoint) -> dict[str, Any]:
    with contextlib.closing(Link(endpoint)) as link:
        return ask(link)
