"""An engine in a child process, which never imports the caller's `__main__` and does not outlive the caller."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
from collections.abc import AsyncIterator
from typing import IO

import anyio
import msgspec

from streamq.config.options import EngineOptions, Started
from streamq.errors import EngineUnavailable
from streamq.protocol.messages import Failure

_MARK = b"-- streamq engine --\n"  # what comes before it was printed by the site's start-up hooks
_BOOT = (
    "import sys; sys.path[:] = sys.argv[2:]; from streamq.engine.main import embedded; "
    f"print({_MARK.decode()!r}, end='', flush=True); embedded()"
)
_EXIT_PATIENCE_S = 5.0


@contextlib.asynccontextmanager
async def embedded_engine(options: EngineOptions) -> AsyncIterator[Started]:
    async with engine_process(options) as (_, started):
        yield started


@contextlib.asynccontextmanager
async def engine_process(options: EngineOptions) -> AsyncIterator[tuple[subprocess.Popen[bytes], Started]]:
    # It gets a session of its own, so that Ctrl-C does not stop it before its clients have closed.
    command = [sys.executable, "-c", _BOOT, "streamq-engine", *map(os.path.abspath, sys.path)]
    pipe, owner = subprocess.PIPE, os.getpid()
    process = subprocess.Popen(command, stdin=pipe, stdout=pipe, bufsize=0, start_new_session=True)
    assert process.stdin is not None and process.stdout is not None
    try:
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(msgspec.json.encode((owner, options)) + b"\n")
        line = await anyio.to_thread.run_sync(_read_answer, process.stdout, abandon_on_cancel=True)
        if not line:
            raise EngineUnavailable("the engine exited while starting: its error is on standard error")
        started, failure = msgspec.json.decode(line, type=tuple[Started | None, Failure | None])
        if failure is not None:
            raise failure.error()
        assert started is not None
        yield process, started
    finally:
        if os.getpid() == owner:
            process.terminate()
            with anyio.CancelScope(shield=True):
                await anyio.to_thread.run_sync(_reap, process, options.drain_timeout_s if options.join else 0.0)


def _read_answer(output: IO[bytes]) -> bytes:
    while (line := output.readline()) and not line.endswith(_MARK):
        pass
    return output.readline()


def _reap(process: subprocess.Popen[bytes], drain_s: float) -> None:
    with process:
        try:
            process.wait(drain_s + _EXIT_PATIENCE_S)
        except subprocess.TimeoutExpired:
            process.kill()
