"""Ray ends a worker's children with SIGKILL, which gives an engine no time to delete its spill files. This does it."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Iterator

from streamq.tiers.ssd import sweep_spill_directories

# The outer shell exits at once, so the one that waits is not the worker's child, and Ray does not kill it.
# It sweeps if the pipe closes with no line written, which means that the worker died.
_WAIT = 'exec 3<&0; (read -r dismissal <&3 || exec "$@") &'
_SWEEP = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import sweep; sweep(sys.argv[1])"
_PAUSES_S = (0.0, 0.5, 1.5, 6.0)  # a dying engine holds its directory's lock until its memory is unmapped


@contextlib.contextmanager
def swept_if_killed(spill_dir: bytes) -> Iterator[None]:
    sweeping = [sys.executable, "-c", _SWEEP, os.fsdecode(spill_dir), *map(os.path.abspath, sys.path)]
    theirs, ours = os.pipe()
    with open(theirs, "rb") as waiting, open(ours, "wb", buffering=0) as dismissal:
        subprocess.run(["/bin/sh", "-c", _WAIT, "streamq-sweeper", *sweeping], stdin=waiting, start_new_session=True)
        try:
            yield
        finally:
            dismissal.write(b"\n")


def sweep(spill_dir: str) -> None:
    with contextlib.suppress(OSError):
        for pause_s in _PAUSES_S:
            if os.listdir(spill_dir):
                time.sleep(pause_s)
                sweep_spill_directories(spill_dir)
