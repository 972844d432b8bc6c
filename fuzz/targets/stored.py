"""What the journal and the checkpoint targets share: the stored fixtures, and a use of whatever an engine has loaded.

An input is a journal's records, which get a frame with a right checksum; or else the whole file.
"""

import shutil
from collections.abc import Iterator
from pathlib import Path

import msgspec

from fuzz.mutating import items
from fuzz.targets.engines import Client, quieten
from streamq.engine.durable import journal_file
from streamq.engine.engine import Engine
from streamq.protocol import messages as p

_FIXTURES = Path(__file__).parents[2] / "tests/durability/fixtures/v1"


def seeds(fixture: str) -> Iterator[bytes]:
    yield msgspec.msgpack.encode(list(journal_file.read_records(str(_FIXTURES / fixture))))
    yield (_FIXTURES / fixture / journal_file.NAME).read_bytes()


def lay_out(fixture: str, data: bytes, directory: Path) -> Path:
    shutil.copytree(_FIXTURES / fixture, directory := directory / fixture)
    if items(data) is not None:
        data = journal_file.header(0) + journal_file.frame(data, 0)
    (directory / journal_file.NAME).write_bytes(data)
    return directory


async def use(engine: Engine, directory: Path) -> None:
    """Read, consume and delete everything."""
    for name, stream in list(engine.catalog.streams.items()):
        keys, fields = list(stream.table.samples), list(stream.table.schema.bits)
        clients = [Client(engine, directory) for _ in range(1 + len(stream.tasks))]
        for id, key in enumerate(keys, 1):
            clients[0].say(p.Get(id, name, [key], None))
        for client, task in zip(clients[1:], stream.tasks, strict=True):
            client.say(p.Consume(1, name, p.ConsumeOptions(fields=fields[:1], task=task, batch_size=2)))
            for message in (p.Want(True), p.Take(1), p.Settle(2, 1, "ack")):
                client.say(message)
        await quieten(engine)
        for call in (p.Stats(1), p.ListDrops(1 << 30, name, None, 0, False), p.Delete(1, name, keys)):
            clients[0].say(call)
        for client in clients:
            client.close()
    engine.tick()
