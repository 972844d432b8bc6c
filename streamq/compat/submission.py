"""Carries the switch into a job that `ray job submit` starts, whose driver inherits nothing from its submitter."""

from __future__ import annotations

import os
import pkgutil
import shlex
from typing import Any

from streamq.compat import settings, switch


def on_submit(**arguments: Any) -> None:
    """Ray calls this in `ray job submit`, and ignores what it returns. So the client's method is wrapped instead."""
    from ray.job_submission import JobSubmissionClient

    if name := os.environ.get(switch.next_hook(switch.SUBMIT_HOOK)):
        pkgutil.resolve_name(name)(**arguments)
    submit = JobSubmissionClient.submit_job

    def submit_switched(client: Any, *, entrypoint: str, runtime_env: Any = None, **others: Any) -> Any:
        changed = dict(runtime_env or {})
        changed["env_vars"] = {**settings.variables(), **(changed.get("env_vars") or {})}
        return submit(client, entrypoint=_switched(entrypoint), runtime_env=changed, **others)

    JobSubmissionClient.submit_job = submit_switched


def _switched(entrypoint: str) -> str:
    """The shell line under `streamq run`. It uses the node's own streamq, so a node that has none fails the job."""
    flags = ["--message-queue"] if switch.replaces_message_queue() else []
    return shlex.join(["python3", "-m", "streamq", "run", *flags, "--", "/bin/sh", "-c", entrypoint])
