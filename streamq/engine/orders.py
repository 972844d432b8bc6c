"""What signals, and its owner's end, have told this process to do."""

from __future__ import annotations

import asyncio
import logging
import math
import signal
import time


class Orders:
    def __init__(self, drain_timeout_s: float) -> None:
        self.stopping = asyncio.Event()
        self.draining = False  # a store hands over its units. Unless it is `stopping`, it stays while it has clients
        self.deadline = math.inf  # for draining
        self.cluster_is_ending = False  # so there is nothing to hand over, or to warn of
        self._drain_timeout_s = drain_timeout_s

    def listen(self) -> None:
        handle = asyncio.get_running_loop().add_signal_handler
        handle(signal.SIGTERM, self.stop)
        handle(signal.SIGINT, self._interrupt)
        handle(signal.SIGUSR1, self._end_with_cluster)
        handle(signal.SIGUSR2, setattr, self, "draining", True)

    def stop(self) -> None:
        """Schedulers may send SIGTERM more than once, so a repeat changes nothing."""
        self.draining, self.deadline = True, min(self.deadline, time.monotonic() + self._drain_timeout_s)
        self.stopping.set()

    def _interrupt(self) -> None:
        if self.draining:
            self.deadline = 0.0
        self.stop()

    def _end_with_cluster(self) -> None:
        self.cluster_is_ending = True
        logging.disable(logging.WARNING)
