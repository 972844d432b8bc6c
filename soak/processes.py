"""Processes that are forked onto a host, so none imports torch again, and that never outlive the run."""

import ctypes
import faulthandler
import logging
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path

from tests.support.hosts import Host

_PR_SET_PDEATHSIG = 1


class Process:
    def __init__(self, name: str, role: str, host: Host, log: Path, main: Callable[[], object], spared: bool) -> None:
        """One that is `spared` is never killed, so that it lives long enough for a leak to show."""
        self.name, self.role, self.host, self.log, self.spared = name, role, host, log, spared
        self._main = main
        self.pid: int | None = None
        self.draining = False  # so it will end by itself, and be started again

    def start(self) -> None:
        parent = os.getpid()
        sys.stdout.flush()
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])  # until the child is ready to hear it
        if pid := os.fork():
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
            self.pid = pid
            return
        status = 1
        try:
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            if os.getppid() == parent:
                self._become()
                self._main()
                status = 0
        except BaseException:  # noqa: BLE001 - a child must never return into its parent's code
            traceback.print_exc()
        finally:
            os._exit(status)

    def signal(self, number: int) -> None:
        if self.pid is not None:
            os.kill(self.pid, number)

    def drain(self) -> None:
        self.draining = True
        self.signal(signal.SIGTERM)

    def kill(self) -> None:
        if self.pid is not None:
            os.kill(self.pid, signal.SIGKILL)
            os.waitpid(self.pid, 0)
            self.pid = None

    def reap(self) -> int | None:
        """Its exit status, once, if it has ended by itself."""
        if self.pid is None or not (ended := os.waitpid(self.pid, os.WNOHANG))[0]:
            return None
        self.pid = None
        return os.waitstatus_to_exitcode(ended[1])

    def _become(self) -> None:
        os.setsid()
        self.host.enter()
        log = os.open(self.log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(log, 1)
        os.dup2(log, 2)
        print(time.strftime("%H:%M:%S"), "started", flush=True)
        logging.basicConfig(format="%(asctime)s %(message)s", level=logging.INFO, force=True)
        faulthandler.enable()
        faulthandler.register(signal.SIGUSR1)
