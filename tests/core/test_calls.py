"""Matching answers to requests."""

from concurrent.futures import Future

import pytest

from streamq.errors import EngineUnavailable, Timeout
from streamq.protocol import messages as p
from streamq.protocol.calls import Pending


def test_each_request_gets_its_own_answer_once():
    pending, heard = Pending(), []
    first, second = (pending.add(lambda value, error, n=n: heard.append((n, value, type(error)))) for n in (1, 2))
    pending.answered(p.Failure.of(second, Timeout("late")))
    for id in (first, first, second, 99):
        pending.answered(p.Reply(id, "value"))
    assert heard == [(2, None, Timeout), (1, "value", type(None))]
    assert not pending.waiting


def test_closing_fails_those_that_wait_and_those_that_come_later():
    pending, early, late, cancelled = Pending(), Future(), Future(), Future()
    pending.expect(cancelled)
    pending.expect(early)
    cancelled.cancel()
    pending.close(EngineUnavailable("gone"))
    pending.expect(late)
    for future in (early, late):
        with pytest.raises(EngineUnavailable, match="gone"):
            future.result(0)
    assert early.exception() is not late.exception()
