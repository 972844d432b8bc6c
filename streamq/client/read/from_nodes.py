"""Opens the part of a plan that is on other nodes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from functools import partial

from streamq.client.batch.locate.leaves import Opened
from streamq.errors import ProtocolError, StreamqError
from streamq.net import frames as f
from streamq.net import readiness
from streamq.net.bulk import BulkConnection, BulkPool, OpenGrant, Unreachable
from streamq.net.excerpts import ExcerptView
from streamq.net.records import DONTWAIT
from streamq.paths.driver import NO_MEMORY, Remote, Source
from streamq.protocol import messages as p

_TICKS = 8
Grants = dict[int, OpenGrant]  # by the index of their holder in a plan


async def open_ahead(bulk: BulkPool, network: p.Network, plan: p.Plan, grants: Grants) -> None:
    """Open those grants that idle connections can, with no thread. A small read then has all its bytes.

    Whatever fails at once is left to `open_excerpts`, which tries again and says why not.
    """
    asked = {index: each for index, holder in enumerate(plan.holders) if (each := bulk.begin(network, holder))}
    try:
        for index, connection in list(asked.items()):
            with contextlib.suppress(OSError, StreamqError):
                if (opened := await _answer(connection)) is None:
                    break
                grants[index] = OpenGrant(bulk, network, plan.holders[index], asked.pop(index), opened)
        else:
            return
        raise Unreachable.at(plan.holders[index], connection.address, f"nothing moved for {connection.timeout_s:g} s")
    finally:
        for connection in asked.values():
            f.hang_up(connection.socket)


async def _answer(connection: BulkConnection) -> f.Opened | None:
    """None if the holder stays silent. Ticks are counted, not clocked, so a loop that was blocked is no fault."""
    silent_ticks = 0
    while not isinstance(answer := connection.poll(f.Opened, DONTWAIT), f.Opened):
        spoke = await readiness.ready(connection.socket, timeout_s=connection.timeout_s / _TICKS)
        if (silent_ticks := 0 if spoke else silent_ticks + 1) == _TICKS:
            return None
    return answer


@contextlib.contextmanager
def open_excerpts(bulk: BulkPool, network: p.Network | None, plan: p.Plan, grants: Grants) -> Iterator[list[Opened]]:
    """Gives the plan's excerpts, in order; their holders keep the bytes in place until the block ends.

    It blocks, unless `grants` has them all already.
    """
    if network is None:
        raise ProtocolError("a plan names other nodes, but this engine has none")

    def open_grant(index: int) -> None:
        grants[index] = bulk.open(network, plan.holders[index])

    try:
        if missing := [partial(open_grant, index) for index in range(len(plan.holders)) if index not in grants]:
            bulk.each(missing)
        yield [_open(grants[spot.holder], spot.excerpt) for spot in plan.units if isinstance(spot, p.AtNode)]
    finally:
        for opened in grants.values():
            opened.close()


def _open(grant: OpenGrant, excerpt: int) -> Opened:
    view = ExcerptView(grant.opened, excerpt)
    if grant.opened.inline:
        return view, Source("dram", view.memory)
    return view, Source("dram", NO_MEMORY, remote=Remote(grant, excerpt))
