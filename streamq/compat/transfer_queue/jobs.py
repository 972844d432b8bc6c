"""Each call of the drop-in is written once, as a `Job`, and offered both blocking and as a coroutine."""

from __future__ import annotations

import functools
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any, Generic, ParamSpec, TypeVar

from streamq.compat.transfer_queue.lifecycle import attached
from streamq.inner.tables import Tables

P = ParamSpec("P")
T = TypeVar("T")


@dataclass(slots=True)
class Job(Generic[T]):
    work: Callable[[Tables], Coroutine[Any, Any, Any]]  # runs on the client's loop
    finish: Callable[[Any], T] = lambda result: result  # then runs in the caller's thread


def twins(make_job: Callable[P, Job[T]]) -> tuple[Callable[P, T], Callable[P, Coroutine[Any, Any, T]]]:
    """From `_name`, the blocking function `name` and the coroutine function `async_name`."""

    def blocking(*args: P.args, **kwargs: P.kwargs) -> T:
        job, attachment = make_job(*args, **kwargs), attached()
        return job.finish(attachment.bridge.call(job.work(attachment.tables)))

    async def awaitable(*args: P.args, **kwargs: P.kwargs) -> T:
        job, attachment = make_job(*args, **kwargs), attached()
        return job.finish(await attachment.bridge.acall(job.work(attachment.tables)))

    for function, prefix in ((blocking, ""), (awaitable, "async_")):
        functools.update_wrapper(function, make_job)
        function.__name__ = prefix + make_job.__name__[1:]
        function.__qualname__ = make_job.__qualname__.removesuffix(make_job.__name__) + function.__name__
    return blocking, awaitable
