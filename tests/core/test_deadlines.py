import pytest

from streamq import threads
from streamq.deadlines import Deadline, Uptime, retry


def failing(*errors):
    left = list(errors)

    def call():
        if left:
            raise left.pop(0)
        return "done"

    return call


def test_retry_outlasts_only_passing_errors_and_only_in_time():
    def is_passing(error):
        return isinstance(error, BlockingIOError)

    assert retry(failing(BlockingIOError(), BlockingIOError()), 600, is_passing, 0) == "done"
    with pytest.raises(PermissionError):
        retry(failing(BlockingIOError(), PermissionError()), 600, is_passing, 0)
    with pytest.raises(BlockingIOError):
        retry(failing(BlockingIOError()), 0, is_passing, 0)
    assert Deadline(-1).left_s == 0 < Deadline(600).left_s


def test_uptime_leaves_out_a_pause():
    uptime = Uptime(1.0)
    assert [uptime.lap(now) for now in (0.5, 1.0, 61.0, 61.25)] == [0.5, 0.5, 1.0, 0.25]
    assert uptime.paused_s == 59


def test_own_threads_are_known_by_their_mark_and_not_by_their_name(monkeypatch):
    monkeypatch.setattr(threads.threading.current_thread(), "name", "streamq-get")
    roles = [threads.current.role]
    threads.spawn("send", lambda: roles.append(threads.current.role)).join()
    with threads.thread_pool("get") as pool:
        roles.append(pool.submit(lambda: threads.current.role).result())
    assert roles == [None, "send", "get"]
