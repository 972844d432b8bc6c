"""A checkpoint: restored into a real engine, which either changes nothing or has streams that can be used."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import anyio

from fuzz.judging import refusable
from fuzz.targets import stored
from fuzz.targets.engines import engine_here, quieten, scratch
from streamq.engine.catalog.inputs import NO_PEER
from streamq.protocol.messages import Restore


def seeds() -> Iterator[bytes]:
    return stored.seeds("checkpoint")


def run(data: bytes) -> bool:
    with scratch() as directory:
        return anyio.run(partial(_restore, stored.lay_out("checkpoint", data, directory)))


async def _restore(path: Path) -> bool:
    async with engine_here() as engine:
        restored = False
        with refusable():
            await engine.checkpoints.restore(str(path), Restore(0, bytes(path)), NO_PEER, {0})
            restored = True
        await quieten(engine)
        assert restored or not (engine.catalog.streams or engine.node.inventory.used_bytes), (
            "a failed restore left something"
        )
        await stored.use(engine, path.parent)
    return restored
