"""Gathers samples into groups, and applies the policy to those that cannot be whole."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import islice, takewhile
from typing import Any

from streamq.engine.batching.items import Verdict
from streamq.engine.ledger import Ledger
from streamq.engine.records import Sample
from streamq.protocol import ConsumeOptions

_LATE_WINDOW_S = 3600.0
_GROUPS_NAMED = 4
_CAUSES = {
    "group_deadline": "its group_deadline passed",
    "group_unfinished": "the stream finished",
    "group_failed": "a member failed or was lost",
}


def name_of(value: Any) -> str:
    """Any tag may name a group, and 1, 1.0 and "1" are three."""
    return value if type(value) is str and not value.startswith("\0") else f"\0{value!r}"


@dataclass(eq=False, slots=True)
class Group:
    value: Any
    born: float
    vacant: int = 0  # members that will not come
    members: dict[Sample, None] = field(default_factory=dict)
    ready: list[Sample] = field(default_factory=list)


class Groups:
    """It holds a sample from the moment that its tag is known until its group is whole or given up."""

    def __init__(
        self,
        options: ConsumeOptions,
        ledger: Ledger,
        verdicts: list[Verdict],
        on_whole: Callable[[Sequence[Sample], Any], None],
    ) -> None:
        assert options.group_by is not None and options.group_size is not None
        self.tag, self.size = options.group_by, options.group_size
        self._deadline_s, self._policy = options.group_deadline, options.group_policy
        self._ledger = ledger
        self._verdicts = verdicts
        self._on_whole = on_whole
        self.forming: OrderedDict[str, Group] = OrderedDict()
        self.ready = 0  # samples, in groups that are forming
        self._of: dict[Sample, Group] = {}
        self._unclaimed = {name for name, gap in ledger.gaps.items() if gap.vacant}  # from before this lineup

    @property
    def members(self) -> int:
        return len(self._of)

    def completable(self, spare: int) -> int:
        """The members of the groups that have all theirs, or could get them from `spare` samples of no known group."""
        sizes = ((len(group.members), group.vacant) for group in self.forming.values())
        return sum(members for members, vacant in sizes if members + vacant + spare >= self.size)

    def see(self, sample: Sample, now: float) -> Group | None:
        group = self._of.get(sample)
        if group is not None or not sample.tags or (value := sample.tags.get(self.tag)) is None:
            return group
        if (group := self.forming.get(name := name_of(value))) is None:
            gap, group = self._ledger.gaps.get(name), Group(value, now)
            if gap is not None and name in self._unclaimed:
                self._unclaimed.remove(name)
                group.vacant = gap.vacant
            elif gap is not None and gap.owed:
                self._ledger.set_gap(name, gap.vacant, gap.owed - 1, now)
                self._verdicts.append(Verdict([sample], "group_late"))
                return None
            self.forming[name] = group
        group.members[sample] = None
        self._of[sample] = group
        return group

    def add(self, sample: Sample, now: float) -> None:
        if (group := self.see(sample, now)) is not None:
            group.ready.append(sample)
            self.ready += 1
            if len(group.ready) + group.vacant >= self.size:
                self._complete(group, now)

    def discard(self, samples: Sequence[Sample], reason: str, now: float) -> None:
        """A deleted member may be put again, so its group goes on waiting."""
        touched: dict[Group, str | None] = {}
        for sample in samples:
            if (group := self._of.pop(sample, None)) is not None:
                del group.members[sample]
                if sample in group.ready:
                    group.ready.remove(sample)
                    self.ready -= 1
                group.vacant += reason != "deleted"
                touched[group] = sample.failure
        for group, failure in touched.items():
            if reason == "deleted":
                if not group.members and not group.vacant:
                    del self.forming[name_of(group.value)]
            elif self._policy != "partial" or group.vacant >= self.size:
                self._close(group, "group_failed", now, failure)
            else:
                self._set_vacant(group.value, group.vacant, now)
                if len(group.ready) + group.vacant >= self.size:
                    self._complete(group, now)

    def mend(self, value: Any, rest: Sequence[Sample], reason: str, now: float) -> None:
        """A group that was ready has lost members."""
        partial = (gap := self._ledger.gaps.get(name_of(value))) is not None and gap.vacant
        if reason == "deleted" and not partial:
            for sample in rest:
                self.add(sample, now)
        elif self._policy == "partial" and rest:
            self._set_vacant(value, self.size - len(rest), now)
            self._on_whole(rest, value)
        else:
            self.retire(value, now)
            if reason != "deleted":
                alarm = self._alarm(value, len(rest), "group_failed", None) if rest else None
                self._verdicts.append(Verdict(list(rest), "group_failed", value, alarm))

    def claim(self, value: Any) -> None:
        self._unclaimed.discard(name_of(value))

    def retire(self, value: Any, now: float) -> None:
        """A group that was delivered in part has gone, so another of its name has to be whole."""
        if name_of(value) in self._ledger.gaps:
            self._set_vacant(value, 0, now)

    def tick(self, now: float) -> None:
        if (deadline_s := self._deadline_s) is not None:
            for group in list(takewhile(lambda group: group.born + deadline_s <= now, self.forming.values())):
                self._close(group, "group_deadline", now)
        for name, gap in list(takewhile(lambda entry: entry[1].at + _LATE_WINDOW_S <= now, self._ledger.gaps.items())):
            self._ledger.set_gap(name, 0 if name in self._unclaimed else gap.vacant, 0, now)
            self._unclaimed.discard(name)

    def finish(self, now: float) -> None:
        for group in list(self.forming.values()):
            self._close(group, "group_unfinished", now)

    def explain(self) -> list[str]:
        facts = []
        if late := self._ledger.dropped["group_late"]:
            facts.append(f"{late} were dropped as late for a group that was given up (a refill needs a new name)")
        if not self.forming:
            return facts
        oldest = islice(self.forming.values(), _GROUPS_NAMED)
        named = ", ".join(f"{group.value!r:.80} has {len(group.ready)} of {self.size}" for group in oldest)
        more = ", ..." * (len(self.forming) > _GROUPS_NAMED)
        return [f"{len(self.forming)} groups are incomplete ({named}{more})", *facts]

    def _complete(self, group: Group, now: float) -> None:
        """Members beyond the group's size begin the next group of its name."""
        whole, group.ready = group.ready, []
        self.ready -= len(whole)
        for sample in whole:
            del group.members[sample], self._of[sample]
        del self.forming[name := name_of(group.value)]
        if group.members:
            self.forming[name], group.born, group.vacant = group, now, 0
        self._on_whole(whole, group.value)

    def _close(self, group: Group, reason: str, now: float, detail: str | None = None) -> None:
        """Stop waiting. The members that are still to come are dropped as they arrive."""
        del self.forming[name := name_of(group.value)]
        self.ready -= len(group.ready)
        for sample in group.members:
            del self._of[sample]
        owed = max(self.size - len(group.members) - group.vacant, 0)
        if self._policy == "partial" and group.ready:
            self._ledger.set_gap(name, self.size - len(group.ready), owed, now)
            self._verdicts.append(Verdict([sample for sample in group.members if sample not in group.ready], reason))
            self._on_whole(group.ready, group.value)
        else:
            self._ledger.set_gap(name, 0, owed, now)
            alarm = self._alarm(group.value, len(group.ready), reason, detail)
            self._verdicts.append(Verdict(list(group.members), reason, group.value, alarm))

    def _alarm(self, value: Any, ready: int, reason: str, detail: str | None) -> str | None:
        if self._policy != "raise":
            return None
        return (
            f"group {value!r:.200} had {ready} of its {self.size} samples when {_CAUSES[reason]}"
            f"{f' ({detail})' if detail else ''}; group_policy='drop' or 'partial' goes on without raising"
        )

    def _set_vacant(self, value: Any, vacant: int, now: float) -> None:
        gap = self._ledger.gaps.get(name := name_of(value))
        self._ledger.set_gap(name, vacant, gap.owed if gap else 0, now)
