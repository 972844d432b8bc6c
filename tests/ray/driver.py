"""A Ray job's driver, which runs the functions that a test sends it."""

import asyncio
import inspect
import socket
import sys
import traceback
from multiprocessing.connection import Connection

_PATIENCE_S = 300


class Job:
    def __init__(self, cluster, number=0):
        self.log = cluster.directory / f"driver-{id(self)}.log"
        ours, theirs = socket.socketpair()
        with theirs, self.log.open("w") as output:
            fd = theirs.fileno()
            self._process = cluster.driver(
                "-m", __name__, fd, number=number, pass_fds=[fd], stdout=output, stderr=output
            )
        self._pipe = Connection(ours.detach())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._pipe.close()
        self._process.wait(_PATIENCE_S)

    def __call__(self, function, *args, **options):
        """What `function`, async or not, returns there. `EOFError` means that the driver died."""
        self._pipe.send((function, args, options))
        assert self._pipe.poll(_PATIENCE_S), self.log.read_text()
        result, failure = self._pipe.recv()
        assert failure is None, f"{failure}\n{self.log.read_text()}"
        return result


def _serve(pipe):
    import ray

    ray.init()
    while True:
        try:
            function, args, options = pipe.recv()
        except EOFError:
            return
        try:
            result = function(*args, **options)
            pipe.send((asyncio.run(result) if inspect.iscoroutine(result) else result, None))
        except Exception:  # noqa: BLE001 - it is the test's to report
            pipe.send((None, traceback.format_exc()))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
