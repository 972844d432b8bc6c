"""Helpers that the suites share."""

from tests.support.checks import assert_same, check_accounts, resources
from tests.support.processes import ROOT, Child, freeze, is_alive, python, serve
from tests.support.streams import drain, fill, payload, task_stats, used_bytes
from tests.support.waiting import eventually, eventually_sync, until_equal

__all__ = [
    "ROOT",
    "Child",
    "assert_same",
    "check_accounts",
    "drain",
    "eventually",
    "eventually_sync",
    "fill",
    "freeze",
    "is_alive",
    "payload",
    "python",
    "resources",
    "serve",
    "task_stats",
    "until_equal",
    "used_bytes",
]
