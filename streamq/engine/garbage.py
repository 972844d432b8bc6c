"""Keeps Python's garbage collector from walking a long backlog again and again, which would stop the loop each time."""

from __future__ import annotations

import gc
import time

_SLOW_S = 0.005
_THAW_AFTER_S = 60.0  # at least
_THAW_PER_PAUSE = 10_000


def spare_survivors() -> None:
    """What survives a slow collection is left out of the next ones.

    Cycles among it may become garbage, so now and then all is looked at once more: the longer that took, the rarer.
    """
    started, thaw_at, is_thawed = 0.0, 0.0, True

    def on_collection(phase: str, facts: dict[str, int]) -> None:
        nonlocal started, thaw_at, is_thawed
        if phase == "start":
            started = time.thread_time()
        elif (pause := time.thread_time() - started) >= _SLOW_S and (facts["generation"] == 2 or not is_thawed):
            if is_thawed:
                thaw_at = time.monotonic() + max(_THAW_AFTER_S, _THAW_PER_PAUSE * pause)
            is_thawed = False
            gc.freeze()
        elif not is_thawed and time.monotonic() >= thaw_at:
            is_thawed = True
            gc.unfreeze()

    gc.callbacks.append(on_collection)
