"""The parts of an engine that its clients' sessions share."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from streamq.engine.catalog.catalog import Catalog
from streamq.engine.cluster.drain import Drains
from streamq.engine.cluster.local_catalog import LocalCatalog
from streamq.engine.cluster.replication import Replication
from streamq.engine.cluster.roster import Roster
from streamq.engine.dispatcher import Dispatcher
from streamq.engine.durable.checkpoints import Checkpoints
from streamq.engine.durable.streams import DurableStreams
from streamq.engine.node.node import Node
from streamq.engine.slices import Work
from streamq.engine.stats.activity import Activity
from streamq.protocol.messages import Alarm


@dataclass(slots=True)
class Services:
    catalog: Catalog  # to read. It changes only through the dispatcher
    dispatcher: Dispatcher
    upstream: LocalCatalog
    node: Node
    roster: Roster
    replication: Replication
    drains: Drains
    durable: DurableStreams
    checkpoints: Checkpoints
    activity: Activity
    stats: Callable[[], Work[dict[str, Any]]]
    writers: dict[str, Callable[[], None]] = field(default_factory=dict)  # how to hang up on each one's connection
    alarms: dict[str, Alarm] = field(default_factory=dict)  # each job's latest
