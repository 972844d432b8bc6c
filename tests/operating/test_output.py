"""An engine or a store whose output nobody reads still serves, and still stops."""

import contextlib
import fcntl
import os
import shutil
import signal
import subprocess
import sys
import uuid
from pathlib import Path

import pytest

import streamq
from tests.support import eventually, eventually_sync, fill, python, serve
from tests.tiers.helpers import KiB, spill_stats

TOKEN = "a-token-that-is-long-enough"


@pytest.fixture
def full_pipe():
    read, write = os.pipe()
    os.set_blocking(write, False)
    with contextlib.suppress(BlockingIOError):
        while True:
            os.write(write, bytes(4096))
    os.set_blocking(write, True)
    yield write
    os.close(read)
    os.close(write)


async def warn_and_serve(sq, spill_dir):
    shutil.rmtree(spill_dir)
    await fill(stream := await sq.stream("s"), 13, 64 * KiB)

    await eventually(lambda: spill_stats(sq, "error"))
    await stream.get(["k0"])


@contextlib.contextmanager
def muffled(pipe, *args):
    """Gives the address of a `streamq serve`, which must end by SIGTERM."""
    name = f"@streamq-test-{uuid.uuid4().hex}"
    args = *args, "--listen", f"ipc://{name}"
    command = [sys.executable, "-m", "streamq", "serve", "--memory", "1MiB", "--log-level", "info", *map(str, args)]
    with subprocess.Popen(command, stdout=pipe, stderr=pipe) as process:
        try:
            eventually_sync(lambda: name in Path("/proc/net/unix").read_text())
            yield f"ipc://{name}"
            process.terminate()
            assert process.wait(60) == 0
        finally:
            process.kill()


async def test_a_served_engine(full_pipe, tmp_path):
    with muffled(full_pipe, "--spill-dir", tmp_path / "spill") as address:
        async with streamq.connect(address) as sq:
            await warn_and_serve(sq, tmp_path / "spill")


async def test_a_store(full_pipe):
    with (
        serve("--memory", "1MiB", "--token", TOKEN, address="tcp://127.0.0.1:0") as catalog,
        muffled(full_pipe, "--join", catalog.address, "--token", TOKEN) as address,
    ):
        async with streamq.connect(address) as sq:
            await fill(await sq.stream("s"), 2)


async def _embedded(_, directory):
    _, write = os.pipe()
    os.write(write, bytes(fcntl.fcntl(write, fcntl.F_GETPIPE_SZ)))
    stderr = os.dup(2)
    os.dup2(write, 2)
    async with streamq.start(memory="1MiB", spill_dir=directory) as sq:
        os.dup2(stderr, 2)
        await warn_and_serve(sq, directory)
        os.kill(pid := (await sq.stats())["engine"]["pid"], signal.SIGTERM)
        ending = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
    return ending.si_code == os.CLD_EXITED, ending.si_status


async def test_an_embedded_engine(spawn, tmp_path):
    assert await spawn(_embedded, tmp_path / "spill").recv() == (True, 0)


_FLOOD = """
import fcntl, os, sys
from streamq.engine.output import never_block_on_output
read, write = os.pipe()
full = os.write(write, bytes(fcntl.fcntl(write, fcntl.F_GETPIPE_SZ)))  # or its thread might catch up half-way
os.dup2(write, 2)
never_block_on_output()
for number in range(50_000):
    print(number, file=sys.stderr)
os.read(read, full)
numbers = []
for line in open(read):
    if "left out" in line:
        break
    numbers.append(int(line))
print(numbers == sorted(set(numbers)), len(numbers) + int(line.split()[1]))
"""


def test_lines_that_find_no_room_are_counted():
    assert python("-c", _FLOOD).stdout == "True 50000\n"
