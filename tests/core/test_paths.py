"""Path drivers, installed as a third party would install them."""

import sys

import pytest

import streamq
from tests.support import assert_same, payload

PLUGIN = """
from streamq.paths import Offer

class Quick:
    def offer(self, route):
        return Offer(0.0, "it is free")

    def move(self, copies, target):
        for source, offset, at, nbytes in copies:
            target.memory[at : at + nbytes] = source.memory[offset : offset + nbytes]

class Slow(Quick):
    def offer(self, route):
        return Offer(60.0, "it is slow")

class Unwilling(Quick):
    def offer(self, route):
        return Offer(None, "no fabric here")

class Failing(Quick):
    def move(self, copies, target):
        target.memory[:8] = b"garbage!"
        raise OSError("link down")
"""


def _read(pipe, folder, address, name, paths):
    sys.path.insert(0, str(folder))
    try:
        with streamq.sync.connect(address, paths=paths) as sq, sq.stream(name).consume(["x"], batch_size=1) as batches:
            batch = next(batches)
            assert_same(batch["x"][0], payload("k"))
            return f"{batch.paths[0].path}: {batch.paths[0].reason}"
    except streamq.StreamqError as error:
        return f"{type(error).__name__}: {error}"


@pytest.mark.parametrize(
    ("installed", "paths", "begins", "says"),
    [
        (["Quick", "Slow"], None, "quick:", "it is free"),
        (["Slow", "Unwilling", "Missing"], None, "shm:", "host's memory"),
        (["Quick", "Slow"], ["slow"], "slow:", "it is slow"),
        (["Failing"], None, "shm:", "failing failed: link down"),
        (["Failing", "Unwilling"], ["failing", "unwilling"], "PathError:", "link down; unwilling: no fabric here"),
        (["Missing"], ["missing"], "PathError:", "cannot be loaded"),
        (["Quick"], ["typo"], "UsageError:", "'quick'"),
    ],
)
async def test_the_router_finds_picks_and_falls_back(client, stream, spawn, tmp_path, installed, paths, begins, says):
    (tmp_path / "plugin.py").write_text(PLUGIN)
    (info := tmp_path / "plugin-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: plugin\nVersion: 1.0\n")
    entries = [f"{name.lower()} = plugin:{name}" for name in installed]
    (info / "entry_points.txt").write_text("\n".join(["[streamq.paths]", *entries]))
    await stream.put("k", {"x": payload("k")})
    outcome = await spawn(_read, tmp_path, client.address, stream.name, paths).recv()
    assert outcome.startswith(begins) and says in outcome
