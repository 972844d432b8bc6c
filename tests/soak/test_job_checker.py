"""Each rule for the job can fail, and lets pass what the documentation allows."""

import zlib

import msgspec
import pytest

from soak import events as e
from soak.job import plan
from soak.job.checker import JobChecker
from soak.job.plan import BATCH, GROUP

KEPT = [id for id in range(400) if not plan.is_filtered(id)]
FILTERED = [id for id in range(400) if plan.is_filtered(id)][:GROUP]
A, B = KEPT[:BATCH], KEPT[BATCH : 2 * BATCH]
HALF = BATCH // 2


def row(id, tokens=b"", attempt=1, version=0):
    while len(tokens) < plan.bounds(id)[-1]:
        tokens += plan.next_turn(id, tokens, attempt, version)
    versions = [turn.version for turn in plan.turns(id, tokens).values()]
    return e.Row(id, id // GROUP, tokens, *map(zlib.crc32, [plan.prompt(id), plan.logprobs(tokens), tokens]), versions)


def put(ids, applied=True):
    return [e.Prompting("p", "job", first, done) for first in ids[::GROUP] for done in (False, applied)]


def take(step, *shares, version=0, first=None):
    """`first` takes the place of the first row."""
    events = [e.Stepped("r", "job", rank, step, version, list(map(row, ids))) for rank, ids in enumerate(shares)]
    events[0].rows[0] = first or events[0].rows[0]
    return events


def ack(step, ranks=2, done=True):
    return [e.Acking("r", "job", rank, step, each) for rank in range(ranks) for each in (False, done)]


def halves(ids):
    return ids[:HALF], ids[HALF:]


def train(step, ids, **options):
    return take(step, *halves(ids), **options) + ack(step)


def drop(ids, reason):
    return [e.Dropped("d", "job", reason, ids)]


def resume(ranks=2, restores=True):
    return [lambda checker: checker.resume(ranks, restores)]


def changed(**fields):
    return put(A) + train(0, A, first=msgspec.structs.replace(row(A[0]), **fields))


def verdict(events, task=None):
    checker = JobChecker(violations := [])
    for event in events:
        event(checker) if callable(event) else checker.apply(event)
    checker.audit(checker.count) if task is None else checker.conclude(task)
    return {violation.kind for violation in violations}


SAVE = [e.Saving("r", "job"), e.Saved("r", "job", "path", 0)]
CATALOG_DIES = [JobChecker.catalog_died]
TOKENS, TURN = row(A[0]).tokens, plan.bounds(A[0])[1]
RESUMED = row(A[0], TOKENS[:TURN], attempt=2)
SPLICED = row(A[0], row(A[0], attempt=2).tokens[:TURN] + TOKENS[TURN:])
SWAPPED = [A[GROUP], *A[1:GROUP], A[0], *A[GROUP + 1 :]]
CASES = {
    "trained": (put(A + B) + train(0, A) + train(1, B), None),
    "a token": (changed(tokens=TOKENS[:-1] + bytes([TOKENS[-1] ^ 1])), "wrong byte"),
    "a turn missing": (changed(tokens=TOKENS[:TURN]), "wrong byte"),
    **{f"the {name}": (changed(**{name: -1}), "wrong byte") for name in ("prompt", "logprobs", "reward", "uid")},
    "the chunks": (changed(versions=[0]), "wrong byte"),
    "resumed": (put(A) + train(0, A, first=RESUMED), None),
    "spliced": (put(A) + train(0, A, first=SPLICED), "splice"),
    "never put": (take(0, A), "never put"),
    "groups mixed": (put(A) + train(0, SWAPPED), "broken group"),
    "a group split": (put(A) + take(0, A[:2], A[2:]) + ack(0), "broken group"),
    "shares overlap": (put(A[:HALF]) + train(0, 2 * A[:HALF]), "trained twice"),
    "in two steps": (put(A) + train(0, A) + train(1, A), "trained twice"),
    "a step skipped": (put(A) + put(B, False) + train(0, A) + train(2, B), "wrong step"),
    "a rank left out": (put(A) + take(0, A) + ack(0), "wrong step"),
    "short": (put(A[GROUP:]) + train(0, A[GROUP:]), "wrong step"),
    "short at the end": ([*put(A[GROUP:]), JobChecker.finishing, *train(0, A[GROUP:])], None),
    "repeated": (put(A) + take(0, *halves(A)) + train(0, A), None),
    "repeated once final": (put(A) + 2 * train(0, A), "wrong step"),
    "dealt anew": (put(A) + take(0, A[HALF:]) + train(0, A), "wrong step"),
    "dealt anew by a new catalog": (put(A) + take(0, A[HALF:]) + CATALOG_DIES + train(0, A), None),
    "as old as allowed": (put(A) + train(0, A, version=plan.MAX_STALENESS), None),
    "stale": (put(A) + train(0, A, version=plan.MAX_STALENESS + 1), "stale"),
    "newer than the model": (put(A) + train(0, A, first=row(A[0], version=1)), "from the future"),
    "vanished": (put(A), "unreported loss"),
    "unanswered": (put(A, applied=False), None),
    "dropped": (put(A + FILTERED) + drop(A, "stale") + drop(FILTERED, "filtered"), None),
    "filtered by mistake": (put(A) + drop(A, "filtered"), "needless loss"),
    "dropped for no reason": (put(A) + drop(A, "max_attempts"), "needless loss"),
    "incomplete too soon": (put(A) + drop(A, "incomplete"), "needless loss"),
    "incomplete at the end": ([*put(A), JobChecker.finishing, *drop(A, "incomplete")], None),
    "lost with no fault": (put(A) + drop(A, "lost"), "needless loss"),
    "filtered, yet trained": (put(A[GROUP:] + FILTERED) + train(0, A[GROUP:] + FILTERED), "dropped yet trained"),
    "dropped, then trained": (put(A) + drop(A, "stale") + train(0, A), "dropped yet trained"),
    "trained, then dropped": (put(A) + train(0, A) + drop(A, "stale"), "dropped yet trained"),
    "a drop died with the catalog": (put(A) + drop(A, "stale") + CATALOG_DIES + train(0, A), None),
    "restored on one rank": (put(A) + SAVE + train(0, A) + resume(1) + take(1, A) + ack(1, 1), None),
    "not back after a restore": (put(A) + take(0, *halves(A)) + SAVE + ack(0) + resume(), "unreported loss"),
    "back from before the checkpoint": (put(A) + train(0, A) + SAVE + resume() + train(1, A), "trained twice"),
    "left from after the checkpoint": (SAVE + put(A) + resume() + take(0, A), "never put"),
    "put during the checkpoint": (SAVE[:1] + put(A + B) + SAVE[1:] + resume() + train(0, A), None),
    "back after a rewind": (put(A) + SAVE + train(0, A) + resume(restores=False) + train(1, A), "trained twice"),
    "killed in its ack": (put(A) + take(0, *halves(A)) + ack(0, done=False) + resume(restores=False), None),
    "killed before its ack": (put(A) + take(0, *halves(A)) + resume(restores=False), "unreported loss"),
}


@pytest.mark.parametrize("case", CASES)
def test_accounting(case):
    events, kind = CASES[case]
    assert verdict(events) == ({kind} if kind else set())


@pytest.mark.parametrize(("acked", "dropped"), [(0, 0), (1, 0), (0, 1), (-1, 1)])
def test_the_engines_counts_are_compared(acked, dropped):
    task = {"acked": BATCH + acked, "dropped": {"stale": BATCH + dropped}}
    assert verdict(put(A + B) + train(0, A) + drop(B, "stale"), task) == ({"miscount"} if acked or dropped else set())


def test_every_rank_must_get_a_sample_that_was_begun_after_the_heal():
    checker = JobChecker([])
    for event in put(A + B) + take(0, A[:HALF], B[:HALF]):
        checker.apply(event)
    assert checker.idlers(since=B[0]) == ["rank 0 of the job gets no new sample"]
