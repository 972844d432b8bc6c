"""The catalog's effects are all carried out, and pins balance themselves."""

import pytest

from fuzz.targets.control import commit
from fuzz.targets.engines import Client, engine_here
from streamq.engine.durable.inspection import inspect_directory
from streamq.engine.pins import Pins
from streamq.engine.session import Session
from streamq.protocol import messages as p
from tests.support import eventually


async def test_an_effect_that_fails_costs_only_its_own_peer(tmp_path, monkeypatch):
    """The put's receipt and its answer come after the plan for the consumer."""
    async with engine_here(tmp_path / "data") as engine:
        writer, reader = Client(engine, tmp_path), Client(engine, tmp_path)
        writer.say(p.Attach(1, "s", durable=True))
        await eventually(lambda: writer.heard)
        reader.say(p.Consume(1, "s", p.ConsumeOptions(fields=["x"], batch_size=1)))
        monkeypatch.setattr(Session, "deliver", lambda *_: 1 / 0)
        writer.grant(request := commit(["a"], writer=("w", 0)))
        writer.say(request)
        await eventually(lambda: writer.heard[-1] == p.Reply(request.id))
        assert "ZeroDivisionError" in reader.heard[-1].message
        assert engine.catalog.stream("s").stats()["tasks"]["default"]["ready"] == 1
    assert inspect_directory(str(tmp_path / "data"))["streams"]["s"]["samples"] == 1


async def test_a_refused_commit_frees_its_unit(tmp_path):
    async with engine_here() as engine:
        writer = Client(engine, tmp_path)
        writer.say(p.Attach(1, "s"))
        writer.grant(request := commit(["twice", "twice"]))
        writer.say(request)
        assert "duplicate key" in writer.heard[-1].message
        assert not (engine.node.inventory.used_bytes or engine.roster.members[0].units)


async def test_a_malformed_commit_to_a_durable_stream_fails_alone(tmp_path):
    async with engine_here(tmp_path / "data") as engine:
        writer = Client(engine, tmp_path)
        writer.say(p.Attach(1, "s", durable=True))
        await eventually(lambda: writer.heard)
        writer.grant(request := commit(["a", "b"]))
        request.versions = [0]
        writer.say(request)
        await eventually(lambda: isinstance(writer.heard[-1], p.Failure))
        assert writer.heard[-1].id == request.id and "malformed commit" in writer.heard[-1].message
        engine.tick()
        assert not (engine.node.inventory.used_bytes or engine.roster.members[0].units)


def test_an_item_is_unpinned_once_when_its_last_pin_goes():
    pins = Pins((unpinned := []).append)
    other = pins.take("b")
    with pytest.raises(KeyError), pins.take("aabc") as pin:
        pin.release("cz")
        assert unpinned == ["c"]
        raise KeyError
    pin.release()
    assert unpinned == ["c", "a"] and "b" in pins
    other.release()
    assert unpinned == ["c", "a", "b"] and not pins.counts
