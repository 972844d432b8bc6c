"""streamq's own threads. Some things are allowed only in them, and others only in the user's, so each is marked."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor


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
