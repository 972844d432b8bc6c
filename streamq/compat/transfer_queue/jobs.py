"""Each call of the drop-in is written once, as a `Job`, and offered both blocking and as a coroutine."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Callable, Coroutine, Sized
from dataclasses import dataclass
from typing import Any, Generic, ParamSpec, TypeVar

from streamq.compat.transfer_queue.lifecycle import attached
from streamq.inner.columns import cards_in_use
from streamq.inner.tables import Tables

P = ParamSpec("P")
T = TypeVar("T")
_FEW_ROWS = 256


@dataclass(slots=True)
class Job(Generic[T]):
    work: Callable[[Tables], Coroutine[Any, Any, Any]]  # runs on the client's loop
    finish: Callable[[Any], T] = lambda result: result  # then runs there too, or in any thread but a loop's

    async def whole(self, tables: Tables) -> T:
        return self.finish(await self.work(tables))


def twins(make_job: Callable[P, Job[T]]) -> tuple[Callable[P, T], Callable[P, Coroutine[Any, Any, T]]]:
    """From `_name`, the blocking function `name` and the coroutine function `async_name`."""

    def blocking(*args: P.args, **kwargs: P.kwargs) -> T:
        job, attachment = make_job(*args, **kwargs), attached()
        return job.finish(attachment.bridge.call(job.work(attachment.tables)))

    async def awaitable(*args: P.args, **kwargs: P.kwargs) -> T:
        if not any(map(_takes_long, (*args, *kwargs.values()))):
            job, attachment = make_job(*args, **kwargs), attached()
            return await attachment.bridge.acall(job.whole(attachment.tables))
        # Device tensors must be noted in this thread, whose queued work makes them.
        job = make_job(*args, **kwargs) if cards_in_use() else await asyncio.to_thread(make_job, *args, **kwargs)
        attachment = attached()
        return await asyncio.to_thread(job.finish, await attachment.bridge.acall(job.work(attachment.tables)))

    for function, prefix in ((blocking, ""), (awaitable, "async_")):
        functools.update_wrapper(function, make_job)
        function.__name__ = prefix + make_job.__name__[1:]
        function.__qualname__ = make_job.__qualname__.removesuffix(make_job.__name__) + function.__name__
    return blocking, awaitable


def _takes_long(argument: Any) -> bool:
    """Whether it is the user's code, or many rows. Either would hold up an event loop."""
    if argument is None or isinstance(argument, str):
        return False
    if type(argument) is list:
        return len(argument) > _FEW_ROWS
    return callable(argument) or (isinstance(argument, Sized) and len(argument) > _FEW_ROWS)
