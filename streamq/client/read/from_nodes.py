"""Opens the part of a plan that is on other nodes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from functools import partial

from streamq.client.read.resolve import Opened
from streamq.errors import ProtocolError
from streamq.net.bulk import Visit, Wires
from streamq.net.excerpts import ExcerptView
from streamq.paths.driver import NO_MEMORY, Remote, Source
from streamq.protocol import messages as p


@contextlib.contextmanager
def visiting(wires: Wires, network: p.Network | None, plan: p.Plan) -> Iterator[list[Opened]]:
    """Blocking. Gives the plan's excerpts, in order; their holders keep the bytes in place until the block ends."""
    if network is None:
        raise ProtocolError("a plan names other nodes, but this engine has none")
    visits: dict[int, Visit] = {}

    def visit(index: int) -> None:
        visits[index] = wires.visit(network, plan.holders[index])

    try:
        wires.each([partial(visit, index) for index in range(len(plan.holders))])
        yield [_open(visits[spot.holder], spot.excerpt) for spot in plan.units if isinstance(spot, p.AtNode)]
    finally:
        for opened in visits.values():
            opened.close()


def _open(visit: Visit, excerpt: int) -> Opened:
    view = ExcerptView(visit.opened, excerpt)
    if visit.opened.inline:
        return view, Source("dram", view.memory)
    return view, Source("dram", NO_MEMORY, remote=Remote(visit, excerpt))
