"""Starting, attaching and closing."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from typing import Any

from streamq.compat import switch
from streamq.compat.attachment import Attachment
from streamq.compat.membership import Membership
from streamq.compat.settings import read_settings
from streamq.errors import StreamqError, UsageError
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
    settings = read_settings(conf)
    if settings.job is not None:
        _forget_interrupted()
    if on_ray():
        switch.check_job()
    with contextlib.ExitStack() as stack:
        attachment = Attachment(settings, "kinds", may_start, _interrupted)
        stack.callback(attachment.close, stay_in_job=_interrupted is not None)
        if settings.metrics_port is not None and not attachment.notes().get("metrics"):
            attachment.note({"metrics": _serve_metrics(attachment, settings.metrics_port)})
        stack.pop_all()
    _current, _interrupted = attachment, None
    return attachment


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

    @attachment.stack.callback
    def withdraw() -> None:
        """Remove the address from the notes, since an engine that outlives this job would give it to the next."""
        if not attachment.is_over:
            with contextlib.suppress(StreamqError):
                attachment.note({"metrics": None})

    return address


def _after_fork() -> None:
    global _lock, _current, _interrupted
    _inherited.extend(filter(None, [_current]))
    _lock, _current, _interrupted = threading.RLock(), None, None


os.register_at_fork(after_in_child=_after_fork)
