"""Real processes for tests: cheap children, fresh interpreters, and `streamq serve`."""

import asyncio
import contextlib
import inspect
import multiprocessing
import os
import secrets
import signal
import subprocess
import sys
import uuid
from pathlib import Path

import psutil

from tests.support.waiting import eventually_sync

# Ray 2.61 starts no cluster without a token, and a fresh machine has none in its home directory.
RAY_TOKEN = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
ROOT = Path(__file__).parents[2]
PYTHONPATH = f"{ROOT}:{ROOT}/tests/site"
_PATIENCE_S = 400  # it only ends a test that has failed, and a loaded machine takes half a minute to import torch
_PRELOADED = ["torch", "pytest", "streamq.sync", "tests.support"]


class Child:
    """Runs `function(pipe, *args)`. What it returns is its last message. It is forked from a server that has torch."""

    def __init__(self, function, *args):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(_PRELOADED)
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_run, args=(function, theirs, args))
        with theirs:
            self._process.start()
        self.pid = self._process.pid

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self._process.close()
        self._pipe.close()

    def send(self, value=None):
        self._pipe.send(value)

    async def recv(self):
        """The child's next message. `EOFError` means that it died: its traceback is on standard error."""
        for _ in range(200 * _PATIENCE_S):
            if self._pipe.poll():
                break
            await asyncio.sleep(0.005)
        return self.recv_sync(timeout=0)

    def recv_sync(self, timeout=_PATIENCE_S):
        assert self._pipe.poll(timeout), "the child is silent"
        return self._pipe.recv()

    def wait(self):
        """Its exit code, or minus the signal that ended it."""
        self._process.join(_PATIENCE_S)
        return self._process.exitcode

    def kill(self):
        """`kill -9`, and wait until it is gone."""
        self._process.kill()
        self._process.join()


def _run(function, pipe, args):
    result = function(pipe, *args)
    pipe.send(asyncio.run(result) if inspect.iscoroutine(result) else result)


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def freeze(pid):
    """SIGSTOP, and wait until it has taken effect."""
    os.kill(pid, signal.SIGSTOP)
    threads = [psutil.Process(thread.id) for thread in psutil.Process(pid).threads()]
    eventually_sync(lambda: all(thread.status() == psutil.STATUS_STOPPED for thread in threads))


def _environment(**extra):
    return {**os.environ, "PYTHONPATH": PYTHONPATH, **extra}


def python(*args, env=None, **options):
    """Run a fresh interpreter to its end."""
    command, env = [sys.executable, *map(str, args)], _environment(**env or {})
    return subprocess.run(command, env=env, capture_output=True, text=True, **{"timeout": _PATIENCE_S, **options})


@contextlib.contextmanager
def serve(*args, address=None):
    """The process of a `streamq serve` that is ready, with its `address` and its `banner`."""
    address = address or f"ipc://@streamq-test-{uuid.uuid4().hex}"
    command = [sys.executable, "-m", "streamq", "serve", "--listen", address, *map(str, args)]
    with subprocess.Popen(command, env=_environment(), stdout=subprocess.PIPE, text=True) as process:
        try:
            process.address, process.banner = address, process.stdout.readline()
            if address.endswith(":0"):
                process.address = process.banner.split()[4]
            assert process.address in process.banner
            yield process
        finally:
            process.kill()
