"""TransferQueue's tasks, which claim samples for good in the order of their creation. There are no leases.

A claim has a ticket, and asking again with that ticket gives the same batch. So the ranks of one replica share a batch,
and a request that is sent again after a restart loses none. A ticket that ranks share outlasts its samples, or a late
rank would take other rows under it.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from itertools import count

from streamq.engine.catalog.records import Claimed
from streamq.engine.catalog.samples.sample import Sample
from streamq.protocol.jobs import SHARED_TICKET


class _Task:
    def __init__(self, samples: Iterable[Sample], position: int) -> None:
        self.unclaimed = dict(zip(samples, count(position)))  # oldest first; neighbours have consecutive positions
        self.tickets: dict[Sample, str] = {}
        self.batches: dict[str, dict[Sample, None]] = {}


class Claims:
    def __init__(self, samples: Mapping[str, Sample]) -> None:
        self.created = 0  # samples, ever
        self.tasks: dict[str, _Task] = {}
        self._samples = samples

    def add(self, samples: Sequence[Sample]) -> None:
        for task in self.tasks.values():
            task.unclaimed.update(zip(samples, count(self.created)))
        self.created += len(samples)

    def remove(self, sample: Sample) -> None:
        for task in self.tasks.values():
            if (ticket := task.tickets.pop(sample, None)) is None:
                del task.unclaimed[sample]
                continue
            del task.batches[ticket][sample]
            if not (task.batches[ticket] or SHARED_TICKET in ticket):
                del task.batches[ticket]

    def batch(self, task: str, ticket: str) -> Iterable[Sample] | None:
        """What is left of an earlier claim, if there was one."""
        return self.tasks[task].batches.get(ticket) if task in self.tasks else None

    def choose(self, task: str, need: int, size: int, group: int) -> list[Sample]:
        """The first `size` unclaimed samples that have the fields `need`, in runs of `group` neighbours. Or none."""
        chosen, run, last = list[Sample](), list[Sample](), 0
        for sample, position in self._task(task).unclaimed.items():
            if sample.mask & need == need:
                if position != last + 1:
                    run.clear()
                run.append(sample)
                last = position
                if len(run) == group:
                    chosen += run
                    run.clear()
                    if len(chosen) >= size:
                        return chosen
        return []

    def take(self, task: str, ticket: str, samples: Sequence[Sample]) -> None:
        state = self._task(task)
        for sample in samples:
            del state.unclaimed[sample]
            state.tickets[sample] = ticket
        state.batches[ticket] = dict.fromkeys(samples)

    def reset(self, task: str | None) -> None:
        self.tasks = {name: state for name, state in self.tasks.items() if task not in (None, name)}

    def are_claimed(self, task: str | None) -> list[bool]:
        tickets = self.tasks[task].tickets if task in self.tasks else {}
        return list(map(tickets.__contains__, self._samples.values()))

    def image(self, stream: str) -> list[Claimed]:
        return [
            Claimed(stream, name, ticket, [sample.key for sample in batch])
            for name, task in self.tasks.items()
            for ticket, batch in task.batches.items()
        ]

    def _task(self, name: str) -> _Task:
        if name not in self.tasks:
            self.tasks[name] = _Task(self._samples.values(), self.created - len(self._samples))
        return self.tasks[name]
