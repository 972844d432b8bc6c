"""streamq's own threads. Some things are allowed only in them, and others only in the user's, so each is marked."""

import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextvars import copy_context
from typing import Any, TypeVar

T = TypeVar("T")


class _Current(threading.local):
    role: str | None = None  # None in a user's thread


current = _Current()


def spawn(role: str, target: Callable[..., object], *arguments: object) -> threading.Thread:
    """Start a thread that does not keep its process alive."""

    def run() -> None:
        current.role = role
        target(*arguments)

    (thread := threading.Thread(target=run, name=f"streamq-{role}", daemon=True)).start()
    return thread


def thread_pool(role: str, size: int | None = 1) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(size, f"streamq-{role}", setattr, (current, "role", role))


class NewThread(Executor):
    """A thread for each call. Unlike a pool it works after the main thread has ended, and no exit waits for it."""

    def __init__(self, role: str) -> None:
        self._role = role

    def submit(self, call: Callable[..., T], /, *arguments: Any, **options: Any) -> Future[T]:
        def run() -> None:
            try:
                future.set_result(call(*arguments, **options))
            except BaseException as error:  # noqa: BLE001 - it is raised to whoever waits
                future.set_exception(error)

        (future := Future[T]()).set_running_or_notify_cancel()
        spawn(self._role, copy_context().run, run)
        return future
