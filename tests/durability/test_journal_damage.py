"""Damage to a journal is told from a torn write, and no segment is deleted on a doubt."""

import os
import shutil
from pathlib import Path

import pytest
import torch

import streamq
from streamq.engine.durable.journal_file import StoredJournal, frame
from tests.support import eventually, fill, python, serve
from tests.tiers.helpers import check_rows, files_in, flip_byte, segments

V1 = Path(__file__).parent / "fixtures" / "v1"
JOURNAL = "streamq.journal"


def command(*args):
    return python("-m", "streamq", *args)


def zero_the_end(path):
    path.write_bytes(path.read_bytes()[:-5000] + bytes(5000))


DAMAGE = {
    "a bit": lambda path, _: flip_byte(path, path.stat().st_size - 100),
    "zeros": lambda path, _: zero_the_end(path),
    "cut": lambda path, _: os.truncate(path, path.stat().st_size - 100),
    "a frame gone": os.truncate,
}


async def write(data, stop):
    """Returns the keys of the first puts, and where the frame of a last, large one begins."""
    with serve("--memory", "16MiB", "--data-dir", data) as engine:
        async with streamq.connect(engine.address) as sq:
            keys = await fill(stream := await sq.stream("s", durable=True), 3)
            before = (data / JOURNAL).stat().st_size
            await stream.put_many([f"many{row}" for row in range(5000)], {"y": torch.arange(5000)})
            getattr(engine, stop)()
            engine.wait()
    return keys, before


@pytest.mark.parametrize("stop", ["terminate", "kill"])
async def test_damage_to_a_write_that_returned_is_refused_and_deletes_nothing(start, tmp_path, stop):
    _, before = await write(tmp_path / "data", stop)
    for name, damage in DAMAGE.items():
        damage((data := shutil.copytree(tmp_path / "data", tmp_path / name)) / JOURNAL, before)
        files = files_in(data)
        with pytest.raises(streamq.StorageError, match=r"is damaged.*`streamq repair`"):
            await start(data_dir=data)
        result = command("inspect", data)
        assert result.returncode == 1 and "`streamq repair`" in result.stderr
        assert files_in(data) == files


async def test_a_repair_goes_on_from_before_the_damage_and_keeps_the_files(start, tmp_path):
    keys, before = await write(data := tmp_path / "data", "terminate")
    assert "needs no repair" in command("repair", data).stdout
    flip_byte(data / JOURNAL, before + 100)
    files, result = files_in(data), command("repair", data)
    (kept,) = data.glob("set-aside-*")
    assert result.returncode == 0 and str(kept) in result.stdout and command("inspect", data).returncode == 0
    stream = await (await start(data_dir=data)).stream("s")
    assert "is using it" in command("repair", data).stderr
    await check_rows(stream, keys)
    await stream.delete(keys)
    await eventually(lambda: not list(data.glob("*.seg")))
    assert files_in(kept) == files
    flip_byte(kept / JOURNAL, before + 100)
    assert len((await (await (await start(data_dir=kept)).stream("s")).list_tags()).tags) == 5003


def test_damage_among_the_images_cannot_be_repaired(tmp_path):
    flip_byte((data := shutil.copytree(V1 / "data", tmp_path / "data")) / JOURNAL, 45)
    files, result = files_in(data), command("repair", data)
    assert result.returncode == 1 and "too early to repair" in result.stderr and files_in(data) == files


async def test_a_torn_write_is_left_out(start, tmp_path):
    keys, _ = await write(data := tmp_path / "data", "kill")
    with open(data / JOURNAL, "ab") as file:
        file.write(frame(b"x" * 100, 0)[:-1])
    result = command("inspect", data)
    assert result.returncode == 0 and "a crash cut short" in result.stdout
    await check_rows(await (await start(data_dir=data)).stream("s"), keys)
    assert not list(data.glob("set-aside-*"))


async def test_version_1_cannot_tell_a_cut_from_a_crash_so_its_files_are_set_aside(start, tmp_path, capfd):
    data = shutil.copytree(V1 / "data", tmp_path / "data")
    os.truncate(data / JOURNAL, (data / JOURNAL).stat().st_size - 1)
    files, result = files_in(data), command("inspect", data)
    assert result.returncode == 1 and "torn or damaged" in result.stdout
    async with streamq.start(memory="4MiB", data_dir=data) as sq:
        assert set((await sq.stats())["streams"]) == {"values", "groups", "replay"}
    (kept,) = data.glob("set-aside-*")
    assert files_in(kept) == files and segments(kept) and str(kept) in capfd.readouterr().err


@pytest.mark.parametrize("version", [1, 2])
async def test_no_changed_byte_passes_for_a_crash(tmp_path, version):
    data = shutil.copytree(V1 / "ranks", tmp_path / "data")
    if version == 2:
        async with streamq.start(memory="4MiB", data_dir=data) as sq:
            await fill(await sq.stream("s", durable=True), 2)
    whole = list(StoredJournal(str(data)).records())
    for at in range((data / JOURNAL).stat().st_size):
        flip_byte(data / JOURNAL, at)
        try:
            journal = StoredJournal(str(data))
            assert list(journal.records()) == whole or (version, journal.ending) == (1, "doubtful"), at
        except streamq.StorageError:
            pass
        flip_byte(data / JOURNAL, at)
