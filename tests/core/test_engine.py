"""Starting, reaching and refusing: the engine's process and its socket."""

import asyncio
import contextlib
import ctypes
import os
import signal
import socket
import struct
import subprocess
from pathlib import Path

import anyio
import msgspec
import pytest

import streamq
from streamq import AuthError, CapacityError, EngineUnavailable, ProtocolError, UsageError
from streamq.address import socket_name
from streamq.protocol import messages as p
from streamq.sizes import MiB
from tests.support import drain, fill, payload, python, serve

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")


async def assert_serving(sq, nbytes=256):
    stream = await sq.stream(f"s-{os.urandom(4).hex()}")
    keys = await fill(stream, 8, nbytes)
    await stream.finish()
    assert await drain(stream) == keys


def refusal(address, data):
    """Send raw bytes to an engine. Returns the error that it ends the connection with, and the descriptors it sent."""
    count, deframer = 0, p.notice_deframer()
    with socket.socket(socket.AF_UNIX) as sock:
        sock.settimeout(15)
        sock.connect(socket_name(address))
        sock.sendall(data)
        assert sock.recv(p.GREETING.size) == p.greeting()
        while True:
            received, fds, _, _ = socket.recv_fds(sock, 1 << 16, 1)
            assert received
            count += len(list(map(os.close, fds)))
            for notice in deframer.feed(received):
                if isinstance(notice, p.Failure) and notice.id == 0:
                    return notice.error(), count


def framed(body):
    return p.greeting() + struct.pack("<I", len(body)) + body


BAD_INPUT = {
    "another protocol": (b"GET / HTTP/1.1\r\n\r\n", "does not speak"),
    "another version": (p.GREETING.pack(p.MAGIC, p.VERSION + 1), f"version {p.VERSION + 1}, not {p.VERSION}"),
    "oversized": (p.greeting() + struct.pack("<I", p.MESSAGE_BYTES_MAX + 1), "over the limit"),
    "empty": (framed(b""), "malformed"),
    "garbage": (framed(b"\xc1\xff\x00"), "malformed"),
    "unknown request": (framed(msgspec.msgpack.encode(["Nonsense", 1])), "malformed"),
    "wrong types": (framed(msgspec.msgpack.encode(["Get", 1, 2, 3, 4])), "malformed"),
    "space not granted": (p.greeting() + p.frame(p.GiveBack(0)), "not granted"),
    "no consumer": (p.greeting() + p.frame(p.Settle(1, 1, "ack")), "no consumer"),
}


@pytest.mark.parametrize("case", BAD_INPUT)
async def test_bad_input_is_refused_and_the_engine_keeps_serving(client, case):
    data, message = BAD_INPUT[case]
    error, _ = refusal(client.address, data)
    assert isinstance(error, ProtocolError) and message in str(error)
    await assert_serving(client)


async def test_a_client_that_stops_in_mid_message_holds_nobody_up(client):
    for data in (b"", p.greeting()[:3], framed(bytes(100))[:-50]):
        with socket.socket(socket.AF_UNIX) as sock:
            sock.connect(socket_name(client.address))
            sock.sendall(data)
            await assert_serving(client)


async def test_a_client_of_another_version_is_told_so(shared_address, monkeypatch, no_leaks):
    monkeypatch.setattr(p.framing, "VERSION", p.VERSION + 1)
    with pytest.raises(ProtocolError, match="install the same streamq"):
        async with streamq.connect(shared_address):
            pass


async def test_a_large_control_message_passes_and_an_oversized_one_fails_alone(client, stream):
    keys, tags = [f"k{i}" for i in range(1100)], {"t": "t" * 64_000}
    with pytest.raises(CapacityError, match="split the call"):
        await stream.put_many(keys, {}, tags=tags)
    assert not client._channel._pending.waiting
    await stream.put_many(keys[:50], {}, tags=tags)
    assert (await stream.get(keys[:50])).tags == [tags] * 50


def _as_nobody(pipe, address):
    with streamq.sync.connect(address):  # imports all that is needed, while this user may read it
        os.setuid(65534)
    with pytest.raises(AuthError, match="user"), streamq.sync.connect(address):
        pass
    error, descriptors = refusal(address, p.greeting())
    return type(error), descriptors


@needs_root
async def test_another_user_gets_no_memory(client, spawn):
    assert await spawn(_as_nobody, client.address).recv() == (AuthError, 0)
    await assert_serving(client)


async def _with_small_dev_shm(pipe):
    if ctypes.CDLL(None).unshare(0x20000):  # CLONE_NEWNS
        return False
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", "/dev/shm"], check=True)
    async with streamq.start(memory="256MiB") as sq:
        await assert_serving(sq, 4 * MiB)
    return os.listdir("/dev/shm")


@needs_root
async def test_a_small_dev_shm_is_no_limit(spawn):
    left = await spawn(_with_small_dev_shm).recv()
    if left is False:
        pytest.skip("cannot make a mount namespace")
    assert left == []


async def _on_one_cpu(pipe):
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    async with streamq.start() as sq:
        await assert_serving(sq)
        return len(os.sched_getaffinity((await sq.stats())["engine"]["pid"]))


async def test_one_cpu_is_enough(spawn):
    assert await spawn(_on_one_cpu).recv() == 1


async def test_engines_load_neither_torch_nor_numpy(sq, client):
    for each in (sq, client):
        await assert_serving(each)
        maps = Path(f"/proc/{(await each.stats())['engine']['pid']}/maps").read_text()
        assert "msgspec" in maps and "libtorch" not in maps and "_multiarray" not in maps


def test_a_script_needs_no_main_guard(tmp_path):
    script = tmp_path / "script.py"
    script.write_text("import streamq\nwith streamq.sync.start() as sq:\n    print(sq.stats()['streams'])\n")
    run = python(script, cwd=tmp_path)
    assert (run.returncode, run.stdout, run.stderr) == (0, "{}\n", "")


@pytest.mark.parametrize("options", [{"memory": "lots"}, {"memory": 1}, {"memory": "999TiB"}, {"listen": "nowhere"}])
async def test_bad_options_start_nothing(start, options):
    with pytest.raises(UsageError, match=str(*options.values())):
        await start(**options)


async def test_an_address_that_cannot_be_used_is_an_error(start, tmp_path):
    with pytest.raises(EngineUnavailable, match="cannot listen"):
        await start(listen=f"ipc://{tmp_path}/absent/s")
    with pytest.raises(EngineUnavailable, match="streamq serve"):
        async with streamq.connect(f"ipc://{tmp_path}/s"):
            pass


async def test_a_cancelled_start_leaves_no_engine(no_leaks):
    async def run():
        async with streamq.start(memory="1MiB"):
            await asyncio.Event().wait()

    for delay in (0, 0.02, 0.3):
        task = asyncio.ensure_future(run())
        await asyncio.sleep(delay)
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task
        assert task.cancelled()


async def test_a_client_is_for_one_loop_while_it_is_open(shared_address, no_leaks):
    async with streamq.connect(shared_address) as sq:
        stream = await sq.stream("closed")
        with pytest.raises(UsageError, match="another event loop"):
            await anyio.to_thread.run_sync(asyncio.run, sq.stats())
    for call in (sq.stats(), stream.put("k", {}), drain(stream)):
        with pytest.raises(EngineUnavailable, match="closed"):
            await call


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_serve_takes_over_a_stale_socket_and_cleans_up(no_leaks, tmp_path_factory, monkeypatch, number):
    path = tmp_path_factory.mktemp("s") / "socket"
    monkeypatch.setenv("STREAMQ_ADDRESS", f"ipc://{path}")
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(str(path))
    with serve("--memory", "8MiB", address=f"ipc://{path}") as engine:
        assert "8.0 MiB" in engine.banner and path.stat().st_mode & 0o077 == 0
        with streamq.sync.connect() as sq:
            sq.stream("s").put("k", {"x": payload("k")})
            assert sq.stats()["engine"]["pid"] == engine.pid
        engine.send_signal(number)
        assert engine.wait() == 0 and not path.exists()


def test_serve_reports_a_bad_option_without_a_traceback():
    run = python("-m", "streamq", "serve", "--memory", "lots")
    assert run.returncode == 1 and "'lots' is not a size" in run.stderr and "Traceback" not in run.stderr


async def test_an_engine_starts_though_a_site_hook_prints(start, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("print('toolkit loaded', flush=True)\nprint('no newline', end='')\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    await assert_serving(await start())
