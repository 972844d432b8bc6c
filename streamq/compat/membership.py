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
from streamq.inner.ray_job import Stack, agree_on_job, announced, on_ray


class Membership(NamedTuple):
    job: str
    ends_it: bool  # this process made up the name, so the job's streams go when it closes
    claim: contextlib.ExitStack  # until it closes, this process's children and Ray job hear the name


async def join_job(client: Client, settings: Settings, resumed: Membership | None) -> Membership:
    """`resumed` is of a job that this process began, and whose engine it lost. Ray may have started anew since."""
    own, _, claim = resumed or Membership(TEMPORARY + secrets.token_hex(6), True, contextlib.ExitStack())
    job = own if resumed else settings.job or _inherited(client, settings)
    if job is None and is_cut_off():
        raise UsageError(
            "this process cannot tell which job it is in: call init() in its parent before starting it, or give the "
            "whole job one STREAMQ_JOB"
        )
    job = job or (SHARED if await _has_engine_to_itself(client, settings) else own)
    if on_ray():
        agreed = await anyio.to_thread.run_sync(agree_on_job, claim, job)
        job = settings.job or agreed
    tell_children(claim, PARENTS_JOB, job)
    return Membership(job, job == own, claim)


def tell_children(stack: Stack, name: str, value: str) -> None:
    """Set a variable until `stack` closes, unless this process inherited that value."""
    if os.environ.get(name) != value:
        os.environ[name] = value
        stack.callback(os.environ.pop, name, None)


def _inherited(client: Client, settings: Settings) -> str | None:
    """An `address` may be another way to the parent's engine, but plain names are safe on that engine alone."""
    job = os.environ.get(PARENTS_JOB)
    return job if client.address == os.environ.get(PARENTS_ENGINE) or (settings.address and job != SHARED) else None


async def _has_engine_to_itself(client: Client, settings: Settings) -> bool:
    """Whether the engine began with this job, and will leave nothing to the next."""
    if settings.address or (on_ray() and await anyio.to_thread.run_sync(announced)):
        return False
    return (await client.stats())["data"] is None
