"""Starting, attaching and closing."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from typing import Any

from streamq.compat import controller, conventions, switch
from streamq.compat.attachment import Attachment
from streamq.compat.membership import Membership
from streamq.compat.settings import read_settings, section
from streamq.compat.transfer_queue.sampler import policy_of
from streamq.errors import UsageError
from streamq.inner.ray_job import on_ray
from streamq.metrics.endpoint import serving

_lock = threading.RLock()
_current: Attachment | None = None
_interrupted: Membership | None = None  # of the job that this process began, while it has no engine
_inherited: list[Attachment] = []  # a parent's, which a forked child must neither use nor finalise


def init(conf: Any = None) -> Any:
    """The job's first call starts the engine: on Ray if that is initialised, and embedded otherwise. Others attach."""
    global _current, _interrupted
    with _lock:
        if (old := _current) is not None and old.is_over:
            # After an outage the others come back to the same job, whose durable partitions are still there.
            goes_on = old.membership.ends_it and not old.has_outlived_job
            _current, _interrupted = None, old.membership if goes_on else None
            old.close(stay_in_job=goes_on)
        if _current is None:
            _attach(conf, may_start=True)
    return conf


def close() -> None:
    """Detach. In the process that started the engine, stop it too; in the one that began a temporary job, end that."""
    global _current
    with _lock:
        _forget_interrupted()
        attachment, _current = _current, None
        if attachment is not None:
            attachment.close()


def get_metrics_endpoint() -> str | None:
    """`host:port` of the Prometheus endpoint, if the config enabled it."""
    try:
        endpoint: str | None = attached().notes().get("metrics")
    except UsageError:
        return None
    return endpoint


def attached() -> Attachment:
    if (attachment := _current) is not None:
        if attachment.has_outlived_job:
            raise UsageError("this process's job has ended, and its partitions with it: call init() to join the next")
        return attachment
    with _lock:
        return _current or _attach(None, may_start=False)


def _attach(conf: Any, may_start: bool) -> Attachment:
    global _current, _interrupted
    settings, chosen = read_settings(conf), _conventions(conf)
    if settings.dense_rows is not None:
        chosen["dense_rows"] = settings.dense_rows
    if settings.job is not None:
        _forget_interrupted()
    if on_ray():
        switch.check_job()
        if switch.is_active():
            controller.answer_look_ups(_current_conventions)
    with contextlib.ExitStack() as stack:
        attachment = Attachment(settings, may_start, _interrupted, describing=True)
        stack.callback(attachment.close, stay_in_job=_interrupted is not None)
        notes = attachment.notes()
        if settings.metrics_port is not None and not notes.get("metrics"):
            chosen["metrics"] = _serve_metrics(attachment, settings.metrics_port)
        if news := {name: value for name, value in chosen.items() if notes.get(name) != value}:
            attachment.note_until_closed(news)
        attachment.conventions = conventions.Conventions.of(notes | news)
        stack.pop_all()
    _current, _interrupted = attachment, None
    return attachment


def _conventions(conf: Any) -> dict[str, Any]:
    """Those that are not the default. A worker that passes the default config must not undo its driver's choice."""
    controller, defaults = section(conf, "controller"), conventions.Conventions()._asdict()
    given = conventions.from_environment() | policy_of(controller.get("sampler") or defaults["sampler"])
    given["polling_mode"] = bool(controller.get("polling_mode"))
    return {name: value for name, value in given.items() if value != defaults[name]}


def _current_conventions() -> conventions.Conventions:
    return attached().conventions


def _forget_interrupted() -> None:
    global _interrupted
    membership, _interrupted = _interrupted, None
    if membership is not None:
        membership.claim.close()


def _serve_metrics(attachment: Attachment, port: int) -> str:
    """Until the attachment closes. On Ray it is at the node's address, since any node may scrape it."""
    host = sys.modules["ray"].util.get_node_ip_address() if on_ray() else "127.0.0.1"
    endpoint = serving(host, port, lambda: attachment.bridge.call(attachment.client.stats()))
    address = endpoint.__enter__()
    attachment.stack.callback(endpoint.__exit__, None, None, None)
    return address


def _after_fork() -> None:
    global _lock, _current, _interrupted
    _inherited.extend(filter(None, [_current]))
    _lock, _current, _interrupted = threading.RLock(), None, None


os.register_at_fork(after_in_child=_after_fork)
