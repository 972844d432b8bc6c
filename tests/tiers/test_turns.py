"""Reads take turns at the disk."""

import contextlib
import threading

from streamq.tiers.turns import Turns
from tests.support import eventually_sync


def test_reads_share_the_disk_up_to_a_bound_and_none_overtakes():
    turns, order, threads = Turns(10), [], []

    def read(nbytes):
        with contextlib.suppress(OSError), turns.take(nbytes):
            order.append(nbytes)
            raise OSError

    with turns.take(4), turns.take(4):
        for nbytes in (99, 1, 10):  # the second would fit now
            threads.append(threading.Thread(target=read, args=(nbytes,), daemon=True))
            threads[-1].start()
            eventually_sync(lambda: len(turns._queue) == len(threads))
        assert order == []
    for thread in threads:
        thread.join(15)
    assert order == [99, 1, 10]
