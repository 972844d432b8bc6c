"""Opens the part of a plan that is on other nodes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from functools import partial

from streamq.client.batch.leaves import Opened
from streamq.errors import ProtocolError
from streamq.net.bulk import BulkPool, OpenGrant
from streamq.net.excerpts import ExcerptView
from streamq.paths.driver import NO_MEMORY, Remote, Source
from streamq.protocol import messages as p


@contextlib.contextmanager
def open_excerpts(bulk: BulkPool, network: p.Network | None, plan: p.Plan) -> Iterator[list[Opened]]:
    """Blocking. Gives the plan's excerpts, in order; their holders keep the bytes in place until the block ends."""
    if network is None:
        raise ProtocolError("a plan names other nodes, but this engine has none")
    grants: dict[int, OpenGrant] = {}

    def open_grant(index: int) -> None:
        grants[index] = bulk.open(network, plan.holders[index])

    try:
        bulk.each([partial(open_grant, index) for index in range(len(plan.holders))])
        yield [_open(grants[spot.holder], spot.excerpt) for spot in plan.units if isinstance(spot, p.AtNode)]
    finally:
        for opened in grants.values():
            opened.close()


def _open(grant: OpenGrant, excerpt: int) -> Opened:
    view = ExcerptView(grant.opened, excerpt)
    if grant.opened.inline:
        return view, Source("dram", view.memory)
    return view, Source("dram", NO_MEMORY, remote=Remote(grant, excerpt))
