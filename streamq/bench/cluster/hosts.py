"""Two hosts: a pair of network namespaces and a cable, with no route out; and the line to the far one."""

import multiprocessing.connection
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from streamq.bench import machine, sandbox
from streamq.deadlines import retry

FAR_IP, _NEAR_IP = "10.78.0.1", "10.78.0.2"
PORT = 7077
_PATIENCE_S = 60


@contextmanager
def far_namespace() -> Iterator[str]:
    """Call it in the sandbox, which becomes the near host. Abstract sockets stay apart, so no memory is shared."""
    sandbox.require_loopback_only()
    agent = [sys.executable, "-m", "streamq", "bench", "far", FAR_IP]
    wait = ["unshare", "--net", "sh", "-c", 'echo; read -r _; exec "$@" >&2', "sh"]
    with subprocess.Popen([*wait, *agent], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as far:
        assert far.stdin is not None and far.stdout is not None
        try:
            far.stdout.readline()
            machine.ip(f"link add eth0 type veth peer name eth0 netns {far.pid}")
            for enter, ip in (((), _NEAR_IP), (("nsenter", f"--target={far.pid}", "--net"), FAR_IP)):
                machine.ip(f"addr add {ip}/24 dev eth0", "link set eth0 up", "link set lo up", enter=enter)
            far.stdin.close()
            yield FAR_IP
        finally:
            far.kill()


def secret() -> bytes:
    return os.environ["STREAMQ_TOKEN"].encode()


class Far:
    """A process of its own on the far host, which runs one system's `far.Agent` until this is closed."""

    def __init__(self, host: str) -> None:
        dial = partial(multiprocessing.connection.Client, (host, PORT), authkey=secret())
        self._line = retry(dial, _PATIENCE_S, lambda error: isinstance(error, ConnectionRefusedError), 0.1)

    def __call__(self, method: str, *arguments: Any) -> Any:
        self._line.send((method, arguments))
        result, failure = self._line.recv()
        if failure:
            raise RuntimeError(f"on the far host:\n{failure}")
        return result

    def close(self) -> None:
        self._line.close()
