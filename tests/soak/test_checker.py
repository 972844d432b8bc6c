"""Each rule of the checker can fail, and lets pass what the documentation allows."""

import numpy as np
import pytest

from soak import events as e
from soak.checker import Checker
from soak.growth import Growth, Usage
from soak.plan import STREAMS, TASKS, scores

START = dict.fromkeys(STREAMS, 0)


def put(stream, outcome="applied", first=0):
    return [e.Putting("p", stream, first, [first + 10, first + 11], 2), e.Put("p", stream, first, outcome)]


def deliver(stream, ids=(0, 1)):
    return [e.Delivered("c", stream, task, list(ids), [id + 10 for id in ids]) for task in TASKS]


def lose(stream):
    return [e.Lost("c", stream, task, [0, 1]) for task in TASKS]


KILL, WIPE = [Checker.store_died], [Checker.catalog_died]
_LACKS_A_NODE = {"nodes": "ab", "lost_nodes": 1, "awaited_units": 0, "units_short_of_replicas": 0, "draining_nodes": []}
GIVEN_UP = [e.Observed("o", "", 1.0, {"cluster": _LACKS_A_NODE})]


def verdict(events):
    checker = Checker()
    for event in events:
        event(checker) if callable(event) else checker.apply(event)
    checker.audit(START, checker.mark())
    return {violation.kind for violation in checker.violations}


ACK = e.Acked("c", "plain", "train", [0])
CASES = {
    "all delivered": (put("plain") + deliver("plain"), None),
    "delivered again": (put("plain") + 2 * deliver("plain"), None),
    "one missing": (put("plain") + deliver("plain", [1]), "unreported loss"),
    "one task missed": (put("plain") + deliver("plain")[1:], "unreported loss"),
    "missing after a lost store": (put("plain") + KILL, "unreported loss"),
    "unanswered, not applied": (put("plain", "unknown"), None),
    "unanswered, applied in part": (put("plain", "unknown") + deliver("plain", [0]), "unreported loss"),
    "refused, yet delivered": (put("plain", "refused") + deliver("plain"), "refused put applied"),
    "never put": (put("plain", first=2) + deliver("plain", [2, 3]) + deliver("plain"), "never put"),
    "acknowledged twice": ([*put("plain"), *deliver("plain"), ACK, ACK], "acknowledged twice"),
    "wiped": ([*put("replicated"), *WIPE], None),
    "durable, yet wiped": ([*put("durable"), *WIPE], "unreported loss"),
    "durable, seen but unanswered": ([*put("durable", "unknown"), *deliver("durable", [0]), *WIPE], None),
    "durable, answered after a restart": (
        [put("durable")[0], *WIPE, put("durable")[1], *deliver("durable", [0])],
        "unreported loss",
    ),
    "missing since the wipe": ([*WIPE, *put("plain")], "unreported loss"),
    "lost with its store": (put("plain") + KILL + lose("plain"), None),
    "lost with no fault": (put("plain") + lose("plain"), "needless loss"),
    "lost with a store that was only given up": (put("plain") + GIVEN_UP + lose("plain"), "needless loss"),
    "put after the store was killed": (KILL + put("plain") + lose("plain"), "needless loss"),
    "replicated, one store killed": (put("replicated") + KILL + lose("replicated"), "needless loss"),
    "replicated, two stores killed": (put("replicated") + 2 * KILL + lose("replicated"), None),
    "durable, every node killed": (put("durable") + 2 * KILL + WIPE + lose("durable"), "needless loss"),
}


@pytest.mark.parametrize("case", CASES)
def test_accounting(case):
    events, kind = CASES[case]
    assert verdict(events) == ({kind} if kind else set())


@pytest.mark.parametrize(("checksum", "score", "wrong"), [(0, 0, False), (1, 0, True), (0, 1, True)])
def test_both_fields_are_compared(checksum, score, wrong):
    delivery = e.Delivered("c", "plain", "train", [0], [10 + checksum], (scores(np.array([0])) + score).tolist())
    assert verdict([*put("plain"), *deliver("plain"), delivery]) == ({"wrong byte"} if wrong else set())


def test_steady_growth_is_a_violation_but_warming_up_and_peaks_are_not():
    growth = Growth()
    growth.readings["warm", 1] = [Usage(min(t, 20) * 10 + 500 * (t == 295), 30, 5) for t in range(300)]
    growth.readings["memory", 2] = [Usage(100 + t / 4, 30, 5) for t in range(300)]
    growth.readings["sockets", 3] = [Usage(100, 30 + t // 8, 5) for t in range(300)]
    growth.readings["brief", 4] = [Usage(100, 30 + t // 2, 5) for t in range(80)]
    found = [violation.detail.partition(" went")[0] for violation in growth.violations()]
    assert found == ["memory: memory_mib", "sockets: descriptors"]
