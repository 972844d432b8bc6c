"""Accounts for every sample, in six bytes each, from what producers and consumers say. It uses none of streamq."""

from collections import Counter
from typing import Any

import numpy as np

from soak import events as e
from soak.job.checker import JobChecker
from soak.plan import NODES, STREAMS, TASKS, Ids, Violation, scores

_BEGUN, _OWED, _REFUSED, _SCORED = 1, 2, 4, 8
_DELIVERED = {task: 16 << 3 * index for index, task in enumerate(TASKS)}
_ACKED = {task: bit << 1 for task, bit in _DELIVERED.items()}
_LOST = {task: bit << 2 for task, bit in _DELIVERED.items()}
_ANY_DELIVERED, _ANY_LOST = sum(_DELIVERED.values()), sum(_LOST.values())


class Account:
    """One stream's samples, by number."""

    def __init__(self) -> None:
        self.count = 0
        self.checksums = np.zeros(1024, np.uint32)
        self.flags = np.zeros(1024, np.uint16)
        self.unanswered: dict[int, int] = {}  # the sizes of puts that may or may not have been applied
        self.in_doubt: set[int] = set()  # those that were still so when a catalog died, perhaps before syncing them
        self.wiped_below = 0  # these may have gone with a catalog
        self.at_risk_below = 0  # and these with a store that died

    def begin(self, first: int, checksums: list[int]) -> None:
        end = first + len(checksums)
        if end > len(self.flags):
            more = (0, end + end // 4 - len(self.flags))
            self.checksums, self.flags = np.pad(self.checksums, more), np.pad(self.flags, more)
        self.checksums[first:end], self.flags[first:end] = checksums, _BEGUN
        self.count, self.unanswered[first] = max(self.count, end), len(checksums)

    def answer(self, first: int, outcome: e.Outcome) -> None:
        if outcome != "unknown":
            self.flags[first : first + self.unanswered.pop(first)] |= _OWED if outcome == "applied" else _REFUSED

    def where(self, any_of: int, none_of: int = 0, start: int = 0, end: int | None = None) -> Ids:
        flags = self.flags[start : self.count if end is None else end]
        return np.flatnonzero((flags & any_of != 0) & (flags & none_of == 0)) + start

    def owed(self, task: str, start: int, end: int | None) -> Ids:
        """A put is applied whole or not at all, so one that shows anywhere is owed to every task."""
        for first, count in self.unanswered.items():
            if first not in self.in_doubt and (flags := self.flags[first : first + count]).max() >= _DELIVERED["score"]:
                flags |= _OWED
        return self.where(_OWED, _DELIVERED[task] | _LOST[task], max(start, self.wiped_below), end)


class Checker:
    def __init__(self) -> None:
        self.accounts = {stream: Account() for stream in STREAMS}
        self.violations: list[Violation] = []
        self.job = JobChecker(self.violations)
        self.errors: Counter[str] = Counter()
        self.progressed: set[tuple[str, str]] = set()  # each worker and stream, since this was last cleared
        self.observed: e.Observed | None = None
        self.whole_at = 0.0  # when every node and every copy was last seen to be there
        self.nbytes = self.redelivered = 0
        self._deaths_since_audit = 0

    def apply(self, event: e.Event) -> None:
        match event:
            case e.Putting():
                self.accounts[event.stream].begin(event.first, event.checksums)
                self.nbytes += event.nbytes
            case e.Put():
                self.accounts[event.stream].answer(event.first, event.outcome)
                if event.outcome == "applied":
                    self.progressed.add((event.worker, event.stream))
            case e.Scored():
                self.accounts[event.stream].flags[event.ids] |= _SCORED
            case e.Delivered():
                self._delivered(event)
            case e.Acked():
                flags, ids = self.accounts[event.stream].flags, np.array(event.ids)
                self._forbid("acknowledged twice", event.stream, event.task, ids[flags[ids] & _ACKED[event.task] != 0])
                flags[ids] |= _ACKED[event.task]
            case e.Lost():
                if self._are_known(event):
                    self.accounts[event.stream].flags[event.ids] |= _LOST[event.task]
            case e.Raised():
                self.errors[event.error] += 1
            case e.Observed():
                self.observed = event
                if _is_whole(event.stats["cluster"]):
                    self.whole_at = event.asked_at
            case _:
                self.job.apply(event)

    def store_died(self) -> None:
        """Only this excuses a reported loss. Its data directory comes back, so a durable stream never has one."""
        self._deaths_since_audit += 1
        for stream, options in STREAMS.items():
            if not options.get("durable") and self._deaths_since_audit >= options.get("replicas", 1):
                self.accounts[stream].at_risk_below = self.accounts[stream].count

    def catalog_died(self) -> None:
        self.store_died()
        self.job.catalog_died()
        for stream, account in self.accounts.items():
            account.in_doubt.update(account.unanswered)
            if not STREAMS[stream].get("durable"):
                account.wiped_below = account.count

    def mark(self) -> dict[str, int]:
        return {stream: account.count for stream, account in self.accounts.items()}

    def owed(self, since: dict[str, int], until: dict[str, int]) -> dict[tuple[str, str], Ids]:
        """By stream and task, the samples between two marks that were put, and neither delivered nor reported lost."""
        owed = {(s, task): self.accounts[s].owed(task, since[s], until[s]) for s in STREAMS for task in TASKS}
        return {whose: ids for whose, ids in owed.items() if len(ids)}

    def audit(self, since: dict[str, int], until: dict[str, int]) -> None:
        """Everything between two marks has had its time, and the cluster is whole."""
        self._deaths_since_audit = 0
        for (stream, task), ids in self.owed(since, until).items():
            self._forbid("unreported loss", stream, task, ids)
        for stream, account in self.accounts.items():
            start, end = since[stream], until[stream]
            needless = account.where(_ANY_LOST, 0, max(start, account.at_risk_below), end)
            self._forbid("needless loss", stream, None, needless)
            refused = account.where(_REFUSED, 0, start, end)
            self._forbid("refused put applied", stream, None, refused[account.flags[refused] >= _DELIVERED["score"]])

    def unscored(self, stream: str) -> list[int]:
        """Reported lost to a scorer that has not yet let them through to the trainers."""
        account = self.accounts[stream]
        return list(map(int, account.where(_LOST["score"], _SCORED, account.wiped_below)))

    def totals(self) -> dict[str, dict[str, int]]:
        """Each sample that was put counts once: as delivered to every task, or as lost, or as wiped."""
        totals = {}
        for stream, account in self.accounts.items():
            flags = account.flags[account.where(_OWED)]
            short = flags[flags & _ANY_DELIVERED != _ANY_DELIVERED]
            lost = int(np.count_nonzero(short & _ANY_LOST))
            wiped = account.flags[account.where(_OWED, _ANY_LOST, 0, account.wiped_below)]
            totals[stream] = {
                "put": len(flags),
                "delivered": len(flags) - len(short),
                "reported_lost": lost,
                "wiped_with_catalog": int(np.count_nonzero(wiped & _ANY_DELIVERED != _ANY_DELIVERED)),
            }
        return totals

    def _delivered(self, event: e.Delivered) -> None:
        if not self._are_known(event):
            return
        account, ids = self.accounts[event.stream], np.array(event.ids)
        wrong = account.checksums[ids] != event.checksums
        if event.scores is not None:
            wrong |= scores(ids) != event.scores
        self._forbid("wrong byte", event.stream, event.task, ids[wrong])
        self.redelivered += int(np.count_nonzero(account.flags[ids] & _DELIVERED[event.task]))
        account.flags[ids] |= _DELIVERED[event.task]
        self.progressed.add((event.worker, event.stream))

    def _are_known(self, event: e.Delivered | e.Lost) -> bool:
        account, ids = self.accounts[event.stream], np.array(event.ids, np.int64)
        unknown = ids[(ids < 0) | (ids >= account.count) | (account.flags.take(ids, mode="clip") == 0)]
        self._forbid("never put", event.stream, event.task, unknown)
        return not len(unknown)

    def _forbid(self, kind: str, stream: str, task: str | None, ids: Ids) -> None:
        if len(ids):
            whose = f"stream {stream}" if task is None else f"task {task} of stream {stream}"
            self.violations.append(Violation(kind, f"{whose}: {len(ids)} samples, from {ids[:5].tolist()}"))


def _is_whole(cluster: dict[str, Any]) -> bool:
    lacking = "awaited_units", "units_short_of_replicas", "draining_nodes"
    return len(cluster["nodes"]) == NODES and not any(cluster[what] for what in lacking)
