"""A directory of one kind, given where another is meant, is refused and left as it was."""

import os
import shutil
import stat
from pathlib import Path

import pytest

import streamq
from tests.support import drain, fill, python, serve
from tests.tiers.helpers import KiB, check_rows, files_in, segments

V1 = Path(__file__).parent / "fixtures" / "v1"
JOURNAL = "streamq.journal"
SAYS = {
    "checkpoint": "is a checkpoint.*`restore`",
    "old checkpoint": "is a checkpoint.*`restore`",
    "empty checkpoint": "is a checkpoint.*`restore`",
    "data": "data_dir of an engine",
    "old data": "data_dir of an engine",
    "store": "data_dir of a store",
    "no journal": "segments but no streamq.journal",
    "foreign journal": "not a streamq journal",
}


async def lay_out(kind, path):
    if kind.startswith("old"):
        shutil.copytree(V1 / kind.split()[1], path)
    elif kind.endswith("checkpoint"):
        async with streamq.start(memory="4MiB") as sq:
            if kind == "checkpoint":
                await fill(await sq.stream("s"), 4)
            await sq.checkpoint(path)
    elif kind == "data":
        async with streamq.start(memory="4MiB", data_dir=path) as sq:
            await fill(await sq.stream("s", durable=True), 4)
    else:
        (shutil.copytree(V1 / "data", path) / JOURNAL).unlink()
        if kind != "no journal":
            (path / ("catalog.id" if kind == "store" else JOURNAL)).write_text("0123456789abcdef" * 2 + "\n")
    return files_in(path)


@pytest.mark.parametrize("kind", [kind for kind in SAYS if "checkpoint" not in kind])
async def test_a_checkpoint_replaces_nothing_but_a_checkpoint(client, tmp_path, kind):
    before = await lay_out(kind, path := tmp_path / "d")
    (tmp_path / "link").symlink_to(path)
    for name in (path, tmp_path / "link"):
        with pytest.raises(streamq.StorageError, match=f"cannot write a checkpoint.*{SAYS[kind]}"):
            await client.checkpoint(name)
    assert files_in(path) == before


@pytest.mark.parametrize("kind", [kind for kind in SAYS if "data" not in kind])
async def test_an_engine_takes_nothing_but_an_engines_data_directory(start, tmp_path, kind):
    before = await lay_out(kind, path := tmp_path / "d")
    with pytest.raises(streamq.StorageError, match=f"data_dir=.*{SAYS[kind]}"):
        await start(data_dir=path)
    assert files_in(path) == before


@pytest.mark.parametrize("kind", ["old checkpoint", "old data", "no journal"])
async def test_a_store_takes_nothing_but_a_stores_data_directory(tmp_path, kind):
    before, token = await lay_out(kind, path := tmp_path / "d"), ("--token", "a-token-that-is-long-enough")
    command = "-m", "streamq", "serve", "--memory", "4MiB", *token
    with serve(*command[3:], address="tcp://127.0.0.1:0") as catalog:
        result = python(*command, "--join", catalog.address, "--data-dir", path)
    assert result.returncode == 1 and SAYS[kind].split(".*")[-1] in result.stderr
    assert files_in(path) == before


async def test_a_checkpoint_replaces_one_of_version_1_and_spares_other_files(sq, tmp_path):
    old = await lay_out("old checkpoint", path := tmp_path / "d")
    others = {"model.pt": b"1", "units-notes.seg": b"2", f"inner/units-{1:016x}.seg": b"3"}
    (path / "inner").mkdir()
    for name, data in others.items():
        (path / name).write_bytes(data)
    keys = await fill(stream := await sq.stream("s"), 4)
    await sq.checkpoint(path)
    assert others.items() <= files_in(path).items() and old.keys() & files_in(path).keys() == {JOURNAL}
    await sq.restore(path)
    await check_rows(stream, keys)


@pytest.mark.parametrize(
    ("data", "spill", "saved"), [("a", "a/b", "a/c"), ("a/b", "a", "a/c"), ("a/b", "a/c", "a"), ("b", "a", "a")]
)
async def test_nested_directories_leave_each_other_alone(no_leaks, tmp_path, data, spill, saved):
    options = {"memory": "1MiB", "data_dir": tmp_path / data, "spill_dir": tmp_path / spill}
    async with streamq.start(**options) as sq:
        durable = await fill(await sq.stream("durable", durable=True), 4)
        spilled = await fill(await sq.stream("spilled"), 32, 64 * KiB)
        await sq.checkpoint(tmp_path / saved)
        await sq.checkpoint(tmp_path / saved)
    async with streamq.start(**options) as sq:
        await check_rows(await sq.stream("durable"), durable)
        await sq.restore(tmp_path / saved)
        await (stream := await sq.stream("spilled")).finish()
        assert await drain(stream) == spilled


async def test_nothing_is_put_among_an_engines_spill_files(start, tmp_path):
    sq = await start(spill_dir=tmp_path / "spill")
    own = Path((await sq.stats())["spill"]["directory"])
    (tmp_path / "link").symlink_to(own)
    for path in (own, own / "below", tmp_path / "link" / "below"):
        for call in (sq.checkpoint(path), start(data_dir=path), start(spill_dir=path)):
            with pytest.raises(streamq.StorageError, match="spill files"):
                await call
    assert not os.listdir(own)


async def test_the_sweep_of_dead_spill_directories_deletes_only_spill(start, tmp_path):
    whole, around, link = (tmp_path / f"streamq-spill-{number:016x}" for number in range(3))
    await lay_out("old checkpoint", whole)
    await lay_out("old data", around / "data")
    await lay_out("no journal", tmp_path / "elsewhere")
    link.symlink_to(tmp_path / "elsewhere")
    before = files_in(tmp_path)
    (around / f"units-{1:016x}.seg").touch()
    await start(spill_dir=tmp_path)
    assert files_in(tmp_path) == before


@pytest.mark.parametrize("umask", [0o022, 0o007])
async def test_a_checkpoint_follows_the_umask_and_the_engines_own_files_are_private(start, tmp_path, umask):
    previous = os.umask(umask)
    try:
        sq = await start("1MiB", spill_dir=tmp_path / "own" / "spill", data_dir=tmp_path / "own" / "data")
    finally:
        os.umask(previous)
    await fill(await sq.stream("durable", durable=True), 1)
    await fill(await sq.stream("spilled"), 32, 64 * KiB)
    for _ in range(2):
        await sq.checkpoint(tmp_path / "new" / "saved")
        for path in (tmp_path / "new", *(tmp_path / "new").rglob("*")):
            assert stat.S_IMODE(path.stat().st_mode) == (0o777 if path.is_dir() else 0o666) & ~umask, path
    own = [*segments(tmp_path / "own"), tmp_path / "own" / "data" / JOURNAL]
    assert {stat.S_IMODE(path.stat().st_mode) for path in own} == {0o600}
