"""Which of Ray's nodes need a store.

Ray counts a node as busy while it has any actor, even one with no resources. So the autoscaler can take a node away
only if its store's actor has gone, and an actor is kept only where there is a use for it.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Collection
from typing import Any, NamedTuple

import ray
from ray._private import state  # Ray has no public call for drains, and its own Serve and Data use this one

from streamq.client.connection.link import Endpoint, ask_once
from streamq.errors import StreamqError
from streamq.protocol import messages as p

_STATS_PATIENCE_S = 2.0
_OURS = "Streamq"  # how the names of this package's actors begin
ID_CHARS = 8  # of a node's id, in its store's name


class Census(NamedTuple):
    alive: set[str]
    draining: dict[str, float | None]  # with the time of day when the node will be killed, if Ray knows it
    in_use: set[str]  # those that need a store now


def take_census(own: str, local: str, with_stores: Collection[str]) -> Census:
    """Blocking. `own` is the catalog's node, which is left out, and `local` its address there."""
    nodes = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"] and node["NodeID"] != own}
    draining = {node: ms / 1000 or None for node, ms in state.state.get_draining_nodes().items() if node in nodes}
    spare = _without_work(nodes) - draining.keys()
    if spare and (stats := _stats(local)) is not None:
        spare = unneeded(spare, with_stores, stats)
    else:
        spare -= set(with_stores)
    return Census(set(nodes), draining, nodes.keys() - spare)


def unneeded(spare: set[str], with_stores: Collection[str], stats: dict[str, Any]) -> set[str]:
    """Of the nodes with no other work, those whose store has no use, or would have none.

    The cluster keeps half a node's memory free, and two nodes if a stream has replicas, as far as it can.
    """
    stores, leaving = stats["cluster"]["nodes"], stats["cluster"]["draining_nodes"]
    by_id = {name.rpartition("/")[2][:ID_CHARS]: name for name in stores}
    names = {node: by_id.get(node[:ID_CHARS]) for node in spare}
    spare = {
        node for node, name in names.items() if (_is_unused(stores[name]) if name else node not in with_stores)
    }  # one that has a store but is not listed is starting, or absent with who knows what
    staying = [store for name, store in stores.items() if name not in {*leaving, *map(names.get, spare)}]
    room_bytes = sum(map(_room_bytes, staying)) - sum(_held_bytes(stores[name]) for name in leaving)
    nodes_short = max((stream["replicas"] for stream in stats["streams"].values()), default=1) - len(staying)
    budget_bytes = stats["memory"]["budget_bytes"]
    for node in sorted(spare, key=lambda node: (node not in with_stores, node)):
        if room_bytes < budget_bytes // 2 or nodes_short > 0:
            spare.remove(node)
            room_bytes, nodes_short = room_bytes + budget_bytes * 3 // 4, nodes_short - 1
    return spare


def _without_work(nodes: dict[str, dict[str, float]]) -> set[str]:
    """No resource is taken there, and the job has no actor there, whose child processes would expect a store."""
    available = state.available_resources_per_node()
    idle = {
        node
        for node, totals in nodes.items()
        if all(
            math.isclose(available.get(node, {}).get(name, 0), total)
            for name, total in totals.items()
            if name != "object_store_memory"
        )
    }
    job = ray.JobID.from_hex(ray.get_runtime_context().get_job_id())
    actors = state.actors(job_id=job, actor_state_name="ALIVE").values() if idle else ()
    return idle - {actor["Address"]["NodeID"] for actor in actors if not actor["ActorClassName"].startswith(_OURS)}


def _stats(local: str) -> dict[str, Any] | None:
    with contextlib.suppress(StreamqError):
        return dict(ask_once(Endpoint(local, _STATS_PATIENCE_S, maps_arena=False), p.Stats(1)))
    return None


def _held_bytes(store: dict[str, Any]) -> int:
    return int(store["memory"]["used_bytes"] + store["spill"]["only_on_disk_bytes"])


def _room_bytes(store: dict[str, Any]) -> int:
    return max(int(store["memory"]["budget_bytes"] * 3 // 4 + store["spill"]["limit_bytes"]) - _held_bytes(store), 0)


def _is_unused(store: dict[str, Any]) -> bool:
    return not (store["clients"] or _held_bytes(store))
