"""Control messages: a script of requests from several clients to a real engine, which must also go on afterwards.

An item is a request, the number of the client that speaks next, `true` for a minute's pause or `false` to hang up.
"""

import contextlib
import struct
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import anyio
import msgspec
from msgspec.structs import replace

from fuzz.judging import refusable
from fuzz.mutating import MALFORMED, items
from fuzz.targets.engines import Client, engine_here, quieten, scratch
from streamq.protocol import cluster as m
from streamq.protocol import messages as p
from streamq.protocol.jobs import PUBLIC
from streamq.units.format import Blueprint, Column, Kind, layout_of
from streamq.units.place import Place

_decode = msgspec.msgpack.Decoder(p.Request | int | bool).decode


def commit(keys: list[str], field: str = "x", kind: Kind = Kind.RAGGED, **more: Any) -> p.Commit:
    rows = 1 if more.get("shared") else len(keys)
    blueprint = Blueprint(layout := layout_of((Column(field, kind, "uint8"),)), rows, [[1] * rows])
    blueprint.write_head(memoryview(unit := bytearray(blueprint.nbytes)))
    tags: list[p.Tags | None] = [{"g": key[0], "priority": 1.5} for key in keys]
    lengths = struct.pack("<q", 1) * rows * (kind == Kind.RAGGED)
    more |= {"lengths": lengths, "unit": bytes(unit)}
    return p.Commit(2, "s", 0, len(unit), layout.encoded, keys, tags, [0] * len(keys), True, **more)


def intending(keys: list[str], intent: p.Intent) -> p.Commit:
    blueprint = Blueprint(layout := layout_of(()), len(keys), [])
    blueprint.write_head(memoryview(unit := bytearray(blueprint.nbytes)))
    return p.Commit(2, "s", 0, len(unit), layout.encoded, keys, None, None, True, unit=bytes(unit), intent=intent)


def seeds() -> Iterator[bytes]:
    keys, stats = ["a0", "a1", "b0", "b1"], p.Stats(9)
    filled = [p.Attach(1, "s"), commit(keys), commit(keys, "y", Kind.SCALAR, writer=("w", 0), describe=True)]
    turn = [p.Want(True), p.Confirm(4, 1), p.Take(1), p.Use(1, True), p.Reject(5, 1, keys[:2]), p.Settle(6, 1, "ack")]
    ending = [p.Want(True), p.Take(2), p.Settle(6, 2, "retry"), p.WhyWaiting(7), 0, p.Advance(3, "s", 4), True, stats]
    ending += [commit(["c0"]), p.Delete(3, "s", ["b1"]), p.Finish(3, "s"), p.ListDrops(3, "s", None, 0, False), True]
    consumers: list[dict[str, Any]] = [
        {"slots": 2, "lease_timeout": 1.0, "max_attempts": 1},
        {"group_by": "g", "group_size": 2, "group_deadline": 1.0, "group_policy": "partial", "max_staleness": 1},
        {"max_tokens": 3, "length_field": "x", "on_incomplete": "drop"},
        {"selector": "priority", "selector_options": {"tag": "priority"}, "seed": 1, "max_uses": 2, "capacity": 3},
        {"selector": "uniform", "max_uses": 2, "drop_last": True},
    ]
    scripts: list[list[Any]] = [
        [*filled, 1, p.Consume(3, "s", p.ConsumeOptions(fields=["x", "y"], batch_size=2, **options)), *turn, *ending]
        for options in consumers
    ]
    ranks = [p.ConsumeOptions(fields=["x"], batch_size=2, rank=rank, world_size=2) for rank in (0, 1)]
    rejoin = p.Consume(3, "s", ranks[1], None, p.Resumed([0, None], 1, "same"))
    scripts.append([*filled, 1, p.Consume(3, "s", ranks[0]), 2, p.Consume(3, "s", ranks[1]), *turn, False, rejoin])
    scripts[-1] += [1, *turn, p.Bye(8, True), *ending[4:]]
    bringing, referring = commit(keys[:2]), commit(keys[2:], blobs=[p.Blob(bytes(16), 0, 9, [(1, "x")])])
    bringing.blobs, bringing.unit = [p.Blob(bytes(16), 64, 9, [(0, "x"), (1, "x")])], bytes(64) + bringing.unit
    bringing.nbytes += 64
    scripts.append(
        [p.Attach(1, "s"), referring, bringing, bringing, referring, p.Get(4, "s", keys, ["x"]), *ending[4:]]
    )
    chunk = p.Edit({"z": p.Chunk(0, 1, "uint8")})
    fork, growing = p.Fork("a0", ["x", "z"]), p.Edit({"z": p.Chunk(None, 1, "uint8")}, ["z"])
    scripts.append([
        p.Attach(1, "s", ["t"], keep_last=2), bringing, commit(["a0"], "z", edits=[growing]), intending(keys[2:], fork),
        commit(["b0"], "z", edits=[growing]), p.Delete(3, "s", keys[:3], ["x"]), 1,
        p.Consume(3, "s", p.ConsumeOptions(fields=["z"], task="t", batch_size=2)), *turn[:3], turn[-1], True,
        0, p.Delete(3, "s", keys, ["z"]), p.Get(4, "s", keys, None), stats,
    ])  # fmt: skip
    scripts.append([
        *(p.Attach(1, name, None, True, None, "kinds") for name in ("s", PUBLIC)), replace(bringing, stream=PUBLIC),
        intending(keys, p.Link("a0", ["x"])), commit(keys[:1], "y", intent=p.Update([0], False)),
        p.Inspect(3, "s", keys, ["y"]), p.Get(4, "s", keys[:1], None, unfinal=True), p.Release(4), commit(keys[:2]),
        p.Delete(3, "s", keys, ["x"]), p.ClearUnlinked(5, PUBLIC, ["a1"]), stats,
    ])  # fmt: skip
    scripts.append([
        p.Attach(1, "s", ["t"], True, None, "kinds", 1), commit(keys, shared=True),
        p.Follow(3, "s", 1.0, 1, "a0", "z", 0),
        commit(["a0"], "z", edits=[chunk]), commit(["a0"], edits=[p.Edit(None, ["z"], True, "why")]), p.Release(3),
        p.Get(4, "s", keys, ["x"]), p.Release(4), p.Describe(5, "s", keys), p.ListLoose(5), p.Pace(6, "s", 1.0, 2),
        p.Claim(9, "s", 1.0, "t", "0/0", ["x"], 2, 2, True), p.Survey(10, "s", ["x"], "t"), p.Locate(11, "s", [0, 9]),
        p.Unclaim(12, "s", None),
        p.ListTags(7, "s", 1.0, None, True), p.Withdraw(6), True, p.Finish(8, "s", "why"), stats,
    ])  # fmt: skip
    scripts.append([
        p.Attach(1, "s"), p.TakeSlab(2, 4096), p.GiveBack(0), p.Reserve(3, "s", 768 << 10, keys, True, True), 1,
        p.Reserve(3, "s", 768 << 10, ["c"], True, False), p.WhyFull(4, 3), True, p.Withdraw(3), p.Ping(5), p.HostOnly(),
        p.Suspect(6, p.OnDisk(b"x", Place(1, 0, 1, 1))), p.Resume(7, "w", "c"), 0, False, stats,
    ])  # fmt: skip
    scripts.append([
        p.Attach(1, "s"), 1, p.OfferPool(2, "pool", "cuda", "card", 4096, {}), 0,
        commit(keys, tail=p.InPool("pool", 0, 64)),
        p.Get(3, "s", keys, None, "cuda"), p.SendRanges("pool", "link", [(0, 1)]), p.Release(3), 1, p.Evacuate(4),
        p.CopiedOut(1, None), False, stats,
    ])  # fmt: skip
    scripts.append([
        p.Attach(1, "s", ["t"], keep_last=2), p.Scan(2, "s", 9, True, 2, None, "leaving"), *filled[1:],
        p.Dismiss(3, "s", keys, "why"), p.Scan(4, "s", 9, True, 2, 64, "oldest", None, True),
        p.Get(5, "s", keys[:1], None, scan=9), p.Release(5), p.Withdraw(4), p.Scan(6, "s", 8, True, 1, None, "newest"),
        p.Withdraw(9), stats,
    ])  # fmt: skip
    scripts.append([p.Attach(1, "s", durable=True), *filled[1:], p.Checkpoint(3, b""), p.Restore(4, b""), stats])
    return map(msgspec.msgpack.encode, scripts)


def run(data: bytes) -> bool:
    script = items(data)
    frames = [data] if script is None else [struct.pack("<I", len(item)) + item for item in script]
    for deframer in (p.notice_deframer, m.from_store, m.from_catalog):
        with refusable():
            list(deframer().feed(b"".join(frames[:1])))
    with scratch() as directory:
        return anyio.run(partial(_play, frames, directory))


async def _play(frames: list[bytes], directory: Path) -> bool:
    steps = list(map(_step, frames))
    durable = any(isinstance(step, p.Attach) and step.durable for step in steps)
    async with engine_here(directory / "data" if durable else None) as engine:
        clients, at, accepted = [Client(engine, directory) for _ in range(3)], 0, True
        for step in steps:
            if step is True:
                with mock.patch("time.monotonic", return_value=time.monotonic() + 60):
                    engine.tick()
            elif step is False:
                clients[at].close()
                clients[at] = Client(engine, directory)
            elif isinstance(step, int):
                at = step % len(clients)
            elif isinstance(step, bytes):
                clients[at].receive(step)
            else:
                if isinstance(step, p.Commit) and not step.offset:
                    clients[at].grant(step)
                if isinstance(step, p.Consume) and step.resumed and step.resumed.catalog == "same":
                    step.resumed.catalog = engine.catalog.id
                clients[at].say(step)
            accepted &= not clients[at].failed
            await quieten(engine)
            engine.catalog.validate()
        for client in clients:
            client.close()
        engine.tick()
        (last := Client(engine, directory)).say(p.Stats(1))
        assert isinstance(last.heard[-1], p.Reply), "the engine does not go on"
    return accepted


def _step(frame: bytes) -> p.Message | int | bytes:
    with contextlib.suppress(*MALFORMED):
        step: p.Message | int = _decode(frame[4:])
        return step
    return frame
