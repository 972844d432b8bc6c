"""Gathers samples into groups, and applies the policy to those that cannot be whole.

Samples with the same value of the `group_by` tag form a group, which is passed on once `group_size` of them are ready.
If a member fails, the deadline passes or the stream finishes first, `group_policy` drops the group, raises a loss, or
passes on the members that are ready.

The missing members of such a group may still arrive, so the ledger remembers how many its name is *owed*. These
stragglers look just like a refill, a fresh try under the same name, so both gather in a new group. That group is *late*
while it has no more members than are owed. A late group that never fills is dropped, but is not a second broken group.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby, islice, takewhile
from typing import Any

from streamq.engine.catalog.batching.items import Verdict
from streamq.engine.catalog.ledger import Ledger
from streamq.engine.catalog.samples.sample import Sample
from streamq.engine.catalog.samples.table import Table
from streamq.engine.slices import Work, empty, gather, slices
from streamq.protocol.messages import ConsumeOptions

_LATE_WINDOW_S = 3600.0
_GROUPS_NAMED = 4
_MATE_LOST = "others of their groups were lost; group_policy='drop' or 'partial' goes on without raising for that"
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
    name: str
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
        table: Table,
        ledger: Ledger,
        verdicts: list[Verdict],
        on_whole: Callable[[Sequence[Sample], Any], None],
        is_stale: Callable[[Sequence[Sample]], bool],
    ) -> None:
        self.tag, self.size = options.group_by or "", options.group_size or 1
        self.in_use = options.group_by is not None  # if not, it stays empty
        self._deadline_s, self._policy = options.group_deadline, options.group_policy
        self._table = table
        self._ledger = ledger
        self._verdicts = verdicts
        self._on_whole = on_whole
        self._is_stale = is_stale
        self.forming: OrderedDict[str, Group] = OrderedDict()
        self.ready = 0  # samples, in groups that are forming
        self._of: dict[Sample, Group] = {}
        self._maybe_late: dict[Group, None] = {}  # all that are late, the least recently joined first
        self._unclaimed = {name for name, gap in ledger.gaps.items() if gap.vacant}  # partial groups to form again

    @property
    def members(self) -> int:
        return len(self._of)

    def late(self) -> list[Group]:
        self._maybe_late = dict.fromkeys(filter(self._is_late, self._maybe_late))
        return list(self._maybe_late)

    def shed(self) -> bool:
        """Drop the older half of the late groups, if there are any."""
        late = self.late()
        for group in late[: (len(late) + 1) // 2]:
            self._close(group, "group_late")
        return bool(late)

    def __contains__(self, sample: Sample) -> bool:
        return sample in self._of

    def completable(self, spare: int, blocked: Container[Sample]) -> int:
        """The members of the groups that have all theirs, or could get them from `spare` samples of no known group."""
        groups = (group for group in self.forming.values() if len(group.members) + group.vacant + spare >= self.size)
        coming = [group for group in groups if not (blocked and any(sample in blocked for sample in group.members))]
        return sum(len(group.members) for group in coming)

    def of(self, samples: Iterable[Sample]) -> list[Group]:
        """Their groups, but for late ones, whose members may not belong together."""
        return [g for g in dict.fromkeys(map(self._of.get, samples)) if g is not None and not self._is_late(g)]

    def dismiss(self, samples: Iterable[Sample], reason: str) -> None:
        """Drop their groups whole, and raise no loss."""
        for group in self.of(samples):
            self._close(group, reason, policy="drop")

    def expect(self, samples: Sequence[Sample]) -> None:
        """Samples that are not ready join their groups as soon as they have the tag."""
        for sample in samples if self.in_use else ():
            self._join(sample)

    def _join(self, sample: Sample) -> Group | None:
        group = self._of.get(sample)
        if group is not None or not sample.tags or (value := sample.tags.get(self.tag)) is None:
            return group
        if (group := self.forming.get(name := name_of(value))) is None:
            group = self.forming[name] = Group(name, value, self._table.now)
            if name in self._unclaimed and (gap := self._ledger.gaps.get(name)) is not None:
                self._unclaimed.remove(name)
                group.vacant = gap.vacant
        if name in self._ledger.gaps:
            self._wait_afresh(group)
        group.members[sample] = None
        self._of[sample] = group
        return group

    def add(self, samples: Sequence[Sample]) -> None:
        """Take in ready samples. A group that arrives whole is passed straight on, which is quicker."""
        tag = self.tag
        for value, neighbours in groupby(samples, lambda sample: (sample.tags or {}).get(tag)):
            if len(run := list(neighbours)) == self.size and self._is_new(value, run):
                self._on_whole(run, value)
                continue
            for sample in run:
                if (group := self._join(sample)) is not None:
                    group.ready.append(sample)
                    self.ready += 1
                    if len(group.ready) + group.vacant >= self.size and not self._drop_stale_stragglers(group):
                        self._complete(group)

    def discard(self, samples: Sequence[Sample], reason: str) -> None:
        """A deleted member may be put again, so its group goes on waiting."""
        touched: dict[Group, str | None] = {}
        for sample in samples:
            if (group := self._of.pop(sample, None)) is not None:
                late = self._is_late(group)
                del group.members[sample]
                if sample in group.ready:
                    group.ready.remove(sample)
                    self.ready -= 1
                if late and reason != "deleted":
                    self._owe(group.name, -1)
                group.vacant += reason != "deleted" and not late
                touched[group] = sample.failure
        for group, failure in touched.items():
            if reason == "deleted" or not group.vacant:
                if not group.members and not group.vacant:
                    del self.forming[group.name]
                    self._maybe_late.pop(group, None)
            elif self._policy != "partial" or group.vacant >= self.size:
                self._close(group, "group_failed", _MATE_LOST if reason == "lost" else failure)
            else:
                self._set_vacant(group.value, group.vacant)
                if len(group.ready) + group.vacant >= self.size:
                    self._complete(group)

    def mend(self, value: Any, rest: Sequence[Sample], reason: str) -> None:
        """A group that was passed on has lost members. Gather the `rest` again, or apply the policy to them."""
        partial = (gap := self._ledger.gaps.get(name_of(value))) is not None and gap.vacant
        if reason == "deleted" and not partial:
            self.add(rest)
        elif self._policy == "partial" and rest:
            self._set_vacant(value, self.size - len(rest))
            self._on_whole(rest, value)
        else:
            self.retire(value)
            if reason != "deleted":
                detail = _MATE_LOST if reason == "lost" else None
                why_lost = self._why_lost(value, len(rest), "group_failed", detail) if rest else None
                self._verdicts.append(Verdict(list(rest), "group_failed", value, why_lost))

    def retract(self, sample: Sample, whole: Sequence[Sample]) -> None:
        """A member is no longer ready. If its group had been passed on `whole`, that gathers again."""
        if (group := self._of.get(sample)) is not None:
            group.ready.remove(sample)
            self.ready -= 1
        self.add([other for other in whole if other is not sample])
        self._join(sample)

    def claim(self, value: Any) -> None:
        """This name's partial group is in a step already, so its vacancies must not go to a new group."""
        self._unclaimed.discard(name_of(value))

    def retire(self, value: Any) -> None:
        """Forget a partial group's vacancies once it has gone, so that the next of its name has to be whole."""
        if name_of(value) in self._ledger.gaps:
            self._set_vacant(value, 0)

    def tick(self) -> Work[None]:
        if not self.in_use:
            return
        now, gaps = self._table.now, self._ledger.gaps
        if (deadline_s := self._deadline_s) is not None:
            overdue = takewhile(lambda group: group.born + deadline_s <= now, self.forming.values())
            yield from self._close_all(overdue, "group_deadline")
        for name in (yield from gather(takewhile(lambda name: gaps[name].at + _LATE_WINDOW_S <= now, gaps))):
            vacant = gaps[name].vacant if name in gaps and name not in self._unclaimed else 0
            if name in self.forming and self._is_late(self.forming[name]):
                self._close(self.forming[name], "group_late")
            self._ledger.set_gap(name, vacant, 0)
            self._unclaimed.discard(name)
            yield self.size

    def finish(self) -> Work[None]:
        return self._close_all(self.forming.values(), "group_unfinished")

    def clear(self) -> Work[None]:
        return empty(self._maybe_late, self.forming, self._of)

    def _close_all(self, groups: Iterable[Group], reason: str) -> Work[None]:
        for some in slices((yield from gather(groups)), self.size):
            for group in some:
                self._close(group, reason)
            yield len(some) * self.size

    def explain(self) -> list[str]:
        if not self.forming:
            return []
        oldest = islice(self.forming.values(), _GROUPS_NAMED)
        named = ", ".join(f"{group.value!r:.80} has {len(group.ready)} of {self.size}" for group in oldest)
        more = ", ..." * (len(self.forming) > _GROUPS_NAMED)
        facts = [f"{len(self.forming)} groups are incomplete ({named}{more})"]
        if late := self.late():
            facts.append(f"{len(late)} of those may be only the stragglers of groups that were given up")
        return facts

    def _is_new(self, value: Any, run: list[Sample]) -> bool:
        """Only strings qualify: other values may be equal, as 1 and 1.0 are, and yet name different groups."""
        if type(value) is not str or (name := name_of(value)) in self.forming or name in self._ledger.gaps:
            return False
        return self._of.keys().isdisjoint(run)

    def _is_late(self, group: Group) -> bool:
        gap = self._ledger.gaps.get(group.name)
        is_open = self.forming.get(group.name) is group and not group.vacant
        return is_open and gap is not None and len(group.members) <= gap.owed

    def _wait_afresh(self, group: Group) -> None:
        """Restart a late group's deadline: its next member may be the first of a refill, which needs the full time."""
        if self._is_late(group):
            group.born = self._table.now
            self.forming.move_to_end(group.name)
            self._owe(group.name, 0)
            self._maybe_late.pop(group, None)
            self._maybe_late[group] = None

    def _drop_stale_stragglers(self, group: Group) -> bool:
        """Left in, they would make the refill's group stale, and the refill's spare members would spoil the next."""
        if group.vacant or (gap := self._ledger.gaps.get(group.name)) is None:
            return False
        stale = [sample for sample in group.ready if self._is_stale([sample])]
        if not 0 < len(stale) <= gap.owed:
            return False
        for sample in stale:
            group.ready.remove(sample)
            del group.members[sample], self._of[sample]
        self.ready -= len(stale)
        self._owe(group.name, -len(stale))
        self._verdicts.append(Verdict(stale, "group_late"))
        return True

    def _owe(self, name: str, more: int) -> None:
        gap = self._ledger.gaps[name]
        self._ledger.set_gap(name, gap.vacant, gap.owed + more)

    def _complete(self, group: Group) -> None:
        """Members beyond the group's size begin the next group of its name."""
        whole, group.ready = group.ready, []
        self.ready -= len(whole)
        for sample in whole:
            del group.members[sample], self._of[sample]
        del self.forming[group.name]
        self._maybe_late.pop(group, None)
        if group.members:
            self.forming[group.name], group.born, group.vacant = group, self._table.now, 0
            self._wait_afresh(group)
        self._on_whole(whole, group.value)

    def _close(self, group: Group, reason: str, detail: str | None = None, policy: str | None = None) -> None:
        late, name, policy = self._is_late(group), group.name, policy or self._policy
        del self.forming[name]
        self._maybe_late.pop(group, None)
        self.ready -= len(group.ready)
        for sample in group.members:
            del self._of[sample]
        owed = max(self.size - len(group.members) - group.vacant, 0)
        if (gap := self._ledger.gaps.get(name)) is not None:
            owed = min(gap.owed + owed, self.size - 1)
        if late:
            self._owe(name, -len(group.members))
            self._verdicts.append(Verdict(list(group.members), "group_late"))
        elif policy == "partial" and group.ready:
            self._ledger.set_gap(name, self.size - len(group.ready), owed)
            self._verdicts.append(Verdict([sample for sample in group.members if sample not in group.ready], reason))
            self._on_whole(group.ready, group.value)
        else:
            self._ledger.set_gap(name, 0, owed)
            why_lost = self._why_lost(group.value, len(group.ready), reason, detail) if policy == "raise" else None
            self._verdicts.append(Verdict(list(group.members), reason, group.value, why_lost))

    def _why_lost(self, value: Any, ready: int, reason: str, detail: str | None) -> str | None:
        if self._policy != "raise":
            return None
        if detail is _MATE_LOST:  # it names no group, so that all of them make one error
            return detail
        return (
            f"group {value!r:.200} had {ready} of its {self.size} samples when {_CAUSES[reason]}"
            f"{f' ({detail})' if detail else ''}; group_policy='drop' or 'partial' goes on without raising"
        )

    def _set_vacant(self, value: Any, vacant: int) -> None:
        gap = self._ledger.gaps.get(name := name_of(value))
        self._ledger.set_gap(name, vacant, gap.owed if gap else 0)
