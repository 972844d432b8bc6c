"""An I/O error at every step of a checkpoint, a durable call and a spill."""

import contextlib
import errno
import itertools
import logging
import os
import shutil
import socket

import pytest

import streamq
from streamq.engine.durable.inspection import inspect_directory
from streamq.tiers import diskio
from tests.durability.inprocess import Script, after_restart, after_restore, contents, engine_here
from tests.support import drain, fill, until_equal, used_bytes

_CHANGES = {"pwritev", "fdatasync", "fsync", "replace", "unlink"}


class FailsOnce:
    """Stands in for the `os` module in `streamq.tiers.diskio`. One of the calls that change the disk fails."""

    def __init__(self, step):
        logging.disable()
        self.failed = None
        self._step, self._steps = step, itertools.count()

    def __getattr__(self, name):
        if name in _CHANGES and next(self._steps) == self._step:
            self.failed = name
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return getattr(os, name)


async def _checkpoint_trial(_, root):
    attempts = []
    async with engine_here() as sq:
        script = Script(await sq.stream("s", tasks=["default"]), lambda _: None)
        await script.put(["a", "b"])
        await sq.checkpoint(root / "saved")
        older = dict(script.editions)
        for step in itertools.count():
            await script.put(["b", f"k{step}"], step + 1)
            disk, returned = FailsOnce(step), False
            diskio.os = disk
            with contextlib.suppress(streamq.StorageError):
                await sq.checkpoint(root / "saved")
                returned = True
            diskio.os = os
            attempts.append((shutil.copytree(root / "saved", root / f"{step}"), dict(script.editions), returned, disk))
            if disk.failed is None:
                break
        assert await contents(sq) == script.editions
        await until_equal(lambda: used_bytes(sq), 0)
    for directory, newer, returned, disk in attempts:
        found = await after_restore(directory)
        assert found == newer or (found == older and not returned), disk.failed
        older = found
    return {disk.failed for *_, disk in attempts[:-1]}, len(os.listdir(root / "saved"))


async def test_an_error_at_any_step_of_a_checkpoint_leaves_a_whole_one_and_a_working_engine(spawn, tmp_path):
    assert await spawn(_checkpoint_trial, tmp_path).recv() == (_CHANGES, 2)


async def _until_it_returns(call, *args):
    async def returned():
        with contextlib.suppress(streamq.StorageError):
            await call(*args)
            return True

    await until_equal(returned, True)


async def _durable_trial(_, root):
    failed = set()
    for step in itertools.count():
        async with engine_here(data_dir=root / f"{step}") as sq:
            script = Script(await sq.stream("s", tasks=["default"], durable=True), lambda _: None)
            disk = diskio.os = FailsOnce(step)
            await _until_it_returns(script.put, ["a", "b", "c"])
            await _until_it_returns(script.put, ["b"], 1)
            await _until_it_returns(script.delete, ["c"])
            diskio.os = os
            shutil.copytree(root / f"{step}", root / f"killed{step}")
        assert await after_restart(root / f"killed{step}") == {"a": 0, "b": 1}, (step, disk.failed)
        if disk.failed is None:
            return failed
        failed.add(disk.failed)


async def test_a_durable_stream_goes_on_after_an_error_at_any_step_and_keeps_what_returned(spawn, tmp_path):
    assert await spawn(_durable_trial, tmp_path).recv() >= {"pwritev", "fdatasync", "fsync"}


async def _spill_trial(_, root):
    async with engine_here(spill_dir=root) as sq:
        disk = diskio.os = FailsOnce(5)
        keys = await fill(stream := await sq.stream("s"), 48, 64 << 10)
        await stream.finish()
        assert await drain(stream) == keys
        return disk.failed, (await sq.stats())["spill"]["lost_units"]


async def test_a_failed_spill_write_loses_nothing(spawn, tmp_path):
    assert await spawn(_spill_trial, tmp_path).recv() == ("pwritev", 0)


class Forbids:
    """Stands in for the `os` module in `streamq.tiers.diskio`, as if another user owned the segments."""

    def __getattr__(self, name):
        return getattr(os, name)

    def open(self, path, *args):
        if path.endswith(".seg"):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        return os.open(path, *args)


async def _forbidden_trial(_, root):
    async with engine_here(data_dir=root / "data") as sq:
        await Script(await sq.stream("s", tasks=["default"], durable=True), lambda _: None).put(["a", "b"])
        await sq.checkpoint(root / "saved")
    diskio.os, denied = Forbids(), pytest.raises(streamq.StorageError, match="Permission denied")
    with denied:
        inspect_directory(str(root / "data"))
    async with engine_here() as sq:
        with denied:
            await sq.restore(root / "saved")
    async with engine_here(data_dir=root / "data") as sq:
        with denied:
            await (await sq.stream("s")).get(["a"])
        with denied:
            await contents(sq)
    diskio.os = os
    return await after_restart(root / "data")


async def test_segments_that_may_not_be_read_are_an_error_and_not_a_loss(spawn, tmp_path):
    assert await spawn(_forbidden_trial, tmp_path).recv() == {"a": 0, "b": 0}


async def _lost_answer_trial(_, directory):
    async with engine_here(data_dir=directory, listen=f"ipc://@streamq-test-{os.getpid()}") as sq:
        stream, append = await sq.stream("s", durable=True), diskio.append
        line = sq._channel.link.socket.dup()

        def cut_and_fail(*_):
            with contextlib.suppress(OSError):
                line.shutdown(socket.SHUT_RDWR)
            raise OSError(errno.ENOSPC, "No space left on device")

        diskio.append = cut_and_fail
        with pytest.raises(streamq.StorageError, match="may not survive a restart"):
            await stream.put("k", {"x": 1})
        diskio.append = append
        return (await stream.get(["k"]))["x"]


async def test_a_put_that_could_not_be_journalled_fails_though_its_answer_was_lost(spawn, tmp_path):
    assert await spawn(_lost_answer_trial, tmp_path).recv() == [1]
