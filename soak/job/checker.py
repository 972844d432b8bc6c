"""Accounts for the job's samples and steps, through its resumes. It uses none of streamq."""

import copy
import zlib
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from soak import events as e
from soak.job import plan
from soak.job.plan import BATCH, GROUP, MAX_STALENESS
from soak.plan import Ids, Violation

_BEGUN, _OWED, _TRAINED, _DROPPED, _ABANDONED = 1, 2, 4, 8, 16
_MAYBE_TRAINED = 32  # the job was killed while its step was being acknowledged
_MAYBE_DROPPED = 64  # a catalog has died since, perhaps before syncing the drop
_ACCOUNTED = _TRAINED | _DROPPED | _MAYBE_TRAINED | _MAYBE_DROPPED
_REASONS = "filtered", "stale", "abandoned", "rewound", "group_failed", "group_late"
_LAST_REASONS = "incomplete", "group_unfinished"  # only once the stream is finished


@dataclass
class _Step:
    shares: dict[int, list[int]] = field(default_factory=dict)  # the latest that each rank got
    acking: set[int] = field(default_factory=set)
    may_change: bool = False  # a catalog has died, perhaps before syncing it


@dataclass
class _History:
    """What a restore takes back."""

    flags: np.ndarray = field(default_factory=lambda: np.zeros(1024, np.uint8))
    steps: defaultdict[int, _Step] = field(default_factory=lambda: defaultdict(_Step))  # that may yet come again


class JobChecker:
    def __init__(self, violations: list[Violation], world_size: int = 2) -> None:
        self.count = 0
        self.world_size = world_size
        self.saved: e.Saved | None = None
        self.counts: Counter[str] = Counter()
        self.drops: Counter[str] = Counter()
        self._violations = violations
        self._now, self._saving, self._saved = _History(), _History(), _History()
        self._short_below = 0  # these may be in a short step
        self._is_finishing = False
        self._begin_life()

    def _begin_life(self) -> None:
        self._latest: dict[int, int] = {}  # by rank: the step that it got last,
        self._acked: dict[int, int] = {}  # the last whose acknowledgement returned,
        self._newest: dict[int, int] = {}  # and its newest sample
        self._closed = -1

    def apply(self, event: e.JobEvent) -> None:
        flags = self._now.flags
        match event:
            case e.Prompting():
                self.count = max(self.count, event.first + GROUP)
                if self.count > len(flags):
                    self._now.flags = flags = np.pad(flags, (0, self.count))
                flags[event.first : event.first + GROUP] |= _OWED if event.applied else _BEGUN
            case e.Happened():
                self.counts[event.what] += 1
            case e.Found():
                ids = self._known(event.ids)
                self.counts["abandoned_episodes"] += int(np.count_nonzero(flags[ids] & _ABANDONED == 0))
                flags[ids] |= _ABANDONED
            case e.Dropped():
                self._dropped(event)
            case e.Stepped():
                self._stepped(event)
            case e.Acking():
                self._acking(event)
            case e.Saving():
                self._saving = copy.deepcopy(self._now)
            case e.Saved():  # what was begun meanwhile may be in it or not
                self.saved, self._saved = event, self._saving
                self._saved.flags = np.pad(self._saved.flags, (0, len(flags) - len(self._saved.flags))) | flags & _BEGUN
                self.counts["checkpoints"] += 1

    def catalog_died(self) -> None:
        flags = self._now.flags
        flags[flags & _DROPPED != 0] |= _MAYBE_DROPPED
        for step in self._now.steps.values():
            step.may_change = True

    def finishing(self) -> None:
        self._is_finishing, self._short_below = True, self.count

    def resume(self, world_size: int, restores: bool) -> None:
        """All of the job's processes are dead, and all that they said has been heard."""
        if restores:
            size, self._now = len(self._now.flags), copy.deepcopy(self._saved)
            self._now.flags = np.pad(self._now.flags, (0, size - len(self._now.flags)))
        else:
            self._short_below = self.count
        for step in self._now.steps.values():
            for rank in step.acking:
                self._now.flags[step.shares[rank]] |= _MAYBE_TRAINED
        self._now.steps.clear()
        self.counts["resumes_by_restore" if restores else "resumes_by_rewind"] += 1
        self.counts["resumes_on_other_ranks"] += world_size != self.world_size
        self.world_size = world_size
        self._begin_life()

    def idlers(self, since: int) -> list[str]:
        ranks = [rank for rank in range(self.world_size) if self._newest.get(rank, -1) < since]
        idle = [f"rank {rank} of the job gets no new sample" for rank in ranks]
        return idle or ([] if self.saved else ["the job writes no checkpoint"])

    def owed(self, until: int) -> Ids:
        flags = self._now.flags[:until]
        return np.flatnonzero((flags & _OWED != 0) & (flags & _ACCOUNTED == 0))

    def audit(self, until: int) -> None:
        self._forbid("unreported loss", self.owed(until))

    def conclude(self, task: dict[str, Any]) -> None:
        """The ranks have reached the end. `task` has the engine's counters for them."""
        for number in sorted(self._now.steps):
            self._close(number)
        self.audit(self.count)
        trained, dropped = self._having(_TRAINED), self._having(_DROPPED, _TRAINED)
        doubtful = self._having(_MAYBE_TRAINED, _TRAINED)
        acked, total = task["acked"], task["acked"] + sum(task["dropped"].values())
        if not trained <= acked <= trained + doubtful or total != self._having(_ACCOUNTED):
            told = f"{trained} trained, {doubtful} perhaps so and {dropped} dropped"
            self._violate("miscount", f"{told}, but the engine has {acked} acknowledged and {task['dropped']}")

    def totals(self) -> dict[str, Any]:
        """Samples that a restore took back are not among `samples`, but stay in `counts` and `drops`."""
        samples = {
            "put": self._having(_OWED | _ACCOUNTED),
            "trained": self._having(_TRAINED),
            "dropped": self._having(_DROPPED, _TRAINED),
            "acknowledged_as_the_job_died": self._having(_MAYBE_TRAINED, _TRAINED | _DROPPED),
        }
        return {"counts": dict(sorted(self.counts.items())), "samples": samples, "drops": dict(self.drops)}

    def _dropped(self, event: e.Dropped) -> None:
        flags, ids = self._now.flags, self._known(event.ids)
        ids = ids[flags[ids] & _DROPPED == 0]
        self._forbid("dropped yet trained", ids[flags[ids] & _TRAINED != 0])
        if event.reason == "filtered":
            self._forbid("needless loss", [id for id in ids.tolist() if not plan.is_filtered(id)])
        elif event.reason not in _REASONS and not (self._is_finishing and event.reason in _LAST_REASONS):
            self._violate("needless loss", f"{ids[:5].tolist()} were dropped as {event.reason!r}")
        flags[ids] |= _DROPPED
        self.drops[event.reason] += len(ids)

    def _stepped(self, event: e.Stepped) -> None:
        rank, number, ids = event.rank, event.step, [row.id for row in event.rows]
        if len(self._known(ids)) < len(ids):
            return
        if number <= self._closed or number > self._latest.get(rank, number) + 1:
            self._violate("wrong step", f"rank {rank} got step {number} after step {self._latest.get(rank)}")
            return
        step = self._now.steps[number]
        for row in event.rows:  # a step stays as it is once a rank has taken it, whatever the version is by then
            self._judge(row, None if step.shares or self._now.flags[row.id] & _MAYBE_TRAINED else event.version)
        groups = [sorted(ids[first : first + GROUP]) for first in range(0, len(ids), GROUP)]
        whole = [list(range(first := group[0] // GROUP * GROUP, first + GROUP)) for group in groups]
        self._forbid("broken group", ids if groups != whole else [])
        if rank in step.shares:
            self.counts["repeated_shares"] += 1
            gone, new = set(step.shares[rank]) - set(ids), set(ids) - set(step.shares[rank])
            if not step.may_change and (new or any(id >= self._short_below for id in gone)):
                self._violate("wrong step", f"rank {rank} got step {number} again, with other samples")
        step.shares[rank], self._latest[rank] = ids, number
        self._newest[rank] = max([self._newest.get(rank, -1), *ids])

    def _judge(self, row: e.Row, version: int | None) -> None:
        turns = plan.turns(row.id, row.tokens)
        if turns is None or (row.uid, row.prompt, row.logprobs, row.reward, row.versions) != (
            row.id // GROUP,
            zlib.crc32(plan.prompt(row.id)),
            zlib.crc32(plan.logprobs(row.tokens)),
            zlib.crc32(row.tokens),
            [turn.version for turn in turns.values()],
        ):
            self._forbid("wrong byte", [row.id])
        elif any(turn.link != zlib.crc32(row.tokens[:start]) for start, turn in turns.items()):
            self._violate("splice", f"sample {row.id} has {list(turns.values())}")
        elif version is not None and min(row.versions) < version - MAX_STALENESS:
            self._violate("stale", f"sample {row.id} has versions {row.versions}, at version {version}")
        elif version is not None and max(row.versions) > version:
            self._violate("from the future", f"sample {row.id} has versions {row.versions}, at version {version}")

    def _acking(self, event: e.Acking) -> None:
        """An acknowledgement that returns is on disk with all before it. So once all ranks' have, a step is final."""
        if (step := self._now.steps.get(event.step)) is not None and event.rank in step.shares:
            step.acking.add(event.rank)
        if event.done:
            self._acked[event.rank] = event.step
            final = min(self._acked.get(rank, -1) for rank in range(self.world_size))
            for number in sorted(number for number in self._now.steps if number <= final):
                self._close(number)

    def _close(self, number: int) -> None:
        flags, step, self._closed = self._now.flags, self._now.steps.pop(number), number
        ids = [id for share in step.shares.values() for id in share]
        is_short = len(ids) < BATCH and min(ids, default=0) >= self._short_below
        if len(step.shares) != self.world_size or is_short or len(ids) > BATCH:
            self._violate("wrong step", f"step {number} gave {len(ids)} samples to ranks {sorted(step.shares)}")
        self._forbid("trained twice", [id for id, times in Counter(ids).items() if times > 1 or flags[id] & _TRAINED])
        dropped = [id for id in ids if plan.is_filtered(id) or flags[id] & (_DROPPED | _MAYBE_DROPPED) == _DROPPED]
        self._forbid("dropped yet trained", dropped)
        flags[ids] |= _TRAINED
        self.counts["steps"] += 1

    def _known(self, ids: list[int]) -> Ids:
        flags = self._now.flags
        unknown = {id for id in ids if not 0 <= id < self.count or not flags[id] & _BEGUN}
        self._forbid("never put", sorted(unknown))
        return np.array([id for id in ids if id not in unknown], np.int64)

    def _having(self, any_of: int, none_of: int = 0) -> int:
        return int(np.count_nonzero((self._now.flags & any_of != 0) & (self._now.flags & none_of == 0)))

    def _forbid(self, kind: str, ids: Ids | list[int]) -> None:
        if len(ids):
            self._violate(kind, f"{len(ids)} samples, from {list(map(int, ids[:5]))}")

    def _violate(self, kind: str, detail: str) -> None:
        self._violations.append(Violation(kind, f"the job: {detail}"))
