"""Which job a process belongs to. The first names it, and the others hear from their parent or from Ray."""

from __future__ import annotations

import contextlib
import os
import secrets
from typing import NamedTuple

import anyio

from streamq import Client
from streamq.compat.engines import is_cut_off
from streamq.compat.settings import PARENTS_ENGINE, PARENTS_JOB, Settings
from streamq.errors import UsageError
from streamq.inner.jobs import SHARED, TEMPORARY
from streamq.inner.ray_job import agree_on_job, announced, on_ray


class Membership(NamedTuple):
    job: str
    ends_it: bool  # this process made up the name, so the job's streams go when it closes


async def join_job(stack: contextlib.AsyncExitStack, client: Client, settings: Settings) -> Membership:
    """Until `stack` closes, this process's children find the same engine and join the same job."""
    fresh = TEMPORARY + secrets.token_hex(6)
    job = settings.job or _inherited(client, settings)
    if job is None and is_cut_off():
        raise UsageError("this process cannot tell which job it is in: call init() in its parent before starting it")
    job = job or (SHARED if await _has_engine_to_itself(client, settings) else fresh)
    if on_ray():
        agreed = await anyio.to_thread.run_sync(agree_on_job, stack, job)
        job = settings.job or agreed
    for name, value in (PARENTS_ENGINE, client.address), (PARENTS_JOB, job):
        if os.environ.get(name) != value:
            os.environ[name] = value
            stack.callback(os.environ.pop, name, None)
    return Membership(job, job == fresh)


def _inherited(client: Client, settings: Settings) -> str | None:
    """An `address` may be another way to the parent's engine, but plain names are safe on that engine alone."""
    job = os.environ.get(PARENTS_JOB)
    return job if client.address == os.environ.get(PARENTS_ENGINE) or (settings.address and job != SHARED) else None


async def _has_engine_to_itself(client: Client, settings: Settings) -> bool:
    """Whether the engine began with this job, and will leave nothing to the next."""
    if settings.address or (on_ray() and await anyio.to_thread.run_sync(announced)):
        return False
    return (await client.stats())["data"] is None
