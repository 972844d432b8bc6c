"""Units with every kind of column and value, and a client's reading of one."""

from collections import OrderedDict
from functools import cache
from types import SimpleNamespace
from typing import Any, cast

import numpy as np
import torch

from streamq.client.connection.link import Hold
from streamq.client.read.from_nodes import Grants
from streamq.client.read.land import Reader
from streamq.paths.router import Router
from streamq.paths.steps import finish
from streamq.protocol import messages as p
from streamq.units.format import Kind, UnitView
from streamq.units.pack import Draft
from streamq.units.values import ValueCodec

ROWS = 3
_CODEC = ValueCodec(allow_pickle=False)
NETWORK = p.Network("", "", "", "", 0, b"", 1.0)


@cache
def units() -> list[bytes]:
    collections = [(1, "a"), {1, 2}, frozenset([3]), torch.Size([4]), {1: 2}, OrderedDict(a=1), bytearray(b"b"), 1j]
    arrays = [np.arange(4).reshape(2, 2), np.float32(1), np.array([1, "a"], object), np.zeros(1, [("a", "u1")])]
    columns: list[dict[str, Any]] = [
        {"ragged": [torch.arange(3), torch.arange(0), torch.arange(5)], "scalar": torch.ones(ROWS)},
        {"shaped": [torch.ones(2, 3), None, torch.ones(4)], "gaps": [torch.tensor(1), None, torch.tensor(2)]},
        {"plain": ["text", {"a": [1.5, b"b"]}, None], "nothing": [None] * ROWS},
        {"extended": [collections, 1 << 80, "\ud800"]},
        {"arrays": [arrays, {"t": torch.ones(2, 2)}, [torch.zeros(0)]]},
        {"leaves": [{"t": torch.ones(4096)}, None, [b"b" * 16384]]},
        {"narrow": [torch.arange(8192) % 9, None, None]},
    ]
    packed = []
    for fields in columns:
        draft = Draft(ROWS, fields.items(), _CODEC)
        draft.study(None).run()
        draft.arrange()
        draft.write(memoryview(memory := bytearray(draft.nbytes)))
        packed.append(bytes(memory))
    return packed


def plan_for(seed: int, location: p.Location) -> p.Plan:
    """What the catalog would send for that seed's unit, whatever has happened to the bytes since."""
    layout = UnitView(memoryview(units()[seed % len(units())])).layout
    columns: list[tuple[str, int, str]] = [column for column in layout.columns if column.kind < Kind.SHAPES]
    keys, pieces = list(map(str, range(ROWS))), [p.Piece(0, 0, 0, 0, 1), p.Piece(0, 0, 1, 1, ROWS - 1)]
    return p.Plan(1, keys, [None] * ROWS, [None] * ROWS, columns, [list(range(len(columns)))], pieces, [location])


def read(plan: p.Plan, arena: memoryview, copy: bool = True, grants: Grants | None = None) -> None:
    """Land a plan, and look at every row."""
    mapping, welcome = SimpleNamespace(writable=arena, protected=arena), SimpleNamespace(network=NETWORK)
    link = SimpleNamespace(attached=True, arena=mapping, welcome=welcome)
    hold = cast(Hold, SimpleNamespace(link=link, farewell=None, end=lambda: None, until_collected=lambda _: None))
    reader = Reader(Router(["shm", "tcp"]), _CODEC)
    try:
        contents = finish(reader.land(hold, plan, None, copy, grants=grants))
        for name in contents.columns:
            assert len(list(contents.build(name))) == ROWS, "a column has lost or gained rows"
    finally:
        reader.bulk.close()
