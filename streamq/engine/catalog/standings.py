"""How far each rank of a task has got with the steps and losses that are not over. It is journalled."""

from __future__ import annotations

from collections.abc import Collection

from streamq.engine.catalog.records import Ranked, RankEvent, Seat
from streamq.engine.catalog.samples.table import Table


class Standings:
    def __init__(self, task: str, table: Table) -> None:
        self._task = task
        self._table = table
        self.acked: dict[int, set[Seat]] = {}  # for each of the ledger's steps
        self.raised: dict[int, set[Seat]] = {}  # for each of its losses that has a place among them
        self.rejoined: set[Seat] = set()  # as new consumers, while it is unknown if any rank outlived the engine
        self.departed: set[Seat] = set()  # that left cleanly, and have not come back

    @property
    def ahead(self) -> set[Seat]:
        return set[Seat]().union(*self.acked.values(), *self.raised.values())

    def note(self, event: RankEvent, seats: Collection[Seat], number: int = 0) -> None:
        if not seats:
            return
        seats = sorted(seats)
        if event == "acked":
            self.acked[number].update(seats)
        elif event == "raised":
            self.raised[number].update(seats)
        elif event == "rewound":
            for past in (*self.acked.values(), *self.raised.values()):
                past.difference_update(seats)
        elif event == "rejoined":
            self.rejoined.update(seats)
        elif event == "left":
            self.departed.update(seats)
        elif event == "returned":
            self.departed.difference_update(seats)
        else:
            self.rejoined.difference_update(seats)
        self._table.log(Ranked(self._table.name, self._task, event, seats, number))

    def rewind(self) -> None:
        """Every rank starts from the oldest step."""
        self.note("rewound", self.ahead)
        self.note("decided", self.rejoined)
        self.note("returned", self.departed)

    def image(self) -> list[tuple[RankEvent, list[Seat], int]]:
        """What to `note` to get the same again."""
        notes: list[tuple[RankEvent, set[Seat], int]] = [("rejoined", self.rejoined, 0), ("left", self.departed, 0)]
        notes += [("acked", seats, step) for step, seats in self.acked.items()]
        notes += [("raised", seats, loss) for loss, seats in self.raised.items()]
        return sorted((event, sorted(seats), number) for event, seats, number in notes if seats)
