"""About a connection as a whole, and the engine behind it."""

from collections.abc import Mapping
from typing import Any

import msgspec

from streamq.protocol.messages.base import (
    Call,
    Message,
    Name,
)

ONLY_NODE = "local"  # the name of the one node of an engine without TCP


class Network(msgspec.Struct):
    """What a client or a store needs to move bytes in a cluster."""

    address: str  # the catalog's
    local: str  # where the node on this host takes clients, if there is one
    node: str  # the name of the node that says this
    catalog_host: str
    bulk_port: int  # the catalog's
    key: bytes  # for bulk connections
    timeout_s: float
    writer: bytes = b""  # the secret by which a remote client pushes
    fabric: tuple[str, str] | None = None  # the kind that this node is on, and its host there
    neighbour: str | None = None  # to a remote client: the last store that joined from its IP address
    encrypt: bool = True  # whether this node, and so its clients, ask for that on bulk connections


class Welcome(Message):
    """On a Unix socket, it comes with the arena's file descriptor."""

    engine: str
    arena_bytes: int
    chunk_bytes: int
    budget_bytes: int
    may_restart: bool  # if it goes, wait for it to come back
    catalog: str  # changes when the catalog restarts
    network: Network | None = None


class Resume(Call):
    """After a broken connection. Answered with the writer's commits that were applied, its surviving streams, and
    those whose journal cannot be written, each with the reason."""

    writer: str
    catalog: str  # that it last spoke to
    streams: dict[Name, str] = {}  # that it has open, with their ids


class Stats(Call):
    pass


def nodes_in(stats: Mapping[str, Any]) -> Mapping[str, Mapping[str, Any]]:
    """Each node's part of the answer to `Stats`, by name."""
    return stats["cluster"]["nodes"] if stats["cluster"] else {ONLY_NODE: stats}


class Ping(Call):
    pass


class Withdraw(Message):
    """Stop waiting on a `Reserve`, a `Watch`, or a `Commit` whose copy finds no room, which is still answered.

    It also ends a permit or a following.
    """

    ticket: int
    failed: bool = False  # the permit's block raised


class Bye(Call):
    """End the connection's leases, grants and waits. Its unreleased plans stay pinned until the socket closes."""

    clean: bool = False  # the client or the consumer's loop ended without an error, and gives back no batch it used
