"""The large cases on a bare catalog. Each returns the work to be measured."""

from itertools import count

from streamq.engine.catalog import inputs
from streamq.engine.catalog.unit import Unit
from streamq.protocol import messages as p
from streamq.units.format import Column, Kind, layout_of
from streamq.units.place import Place
from tests.catalog.driver import CALL, STREAM, Driver


class Job(Driver):
    def __init__(self):
        super().__init__(["default"])
        self._numbers = count(1)

    def put(self, numbers, field="x"):
        """In groups of 8, at version 0."""
        keys, tags = list(map(str, numbers)), [{"uid": number // 8} for number in numbers]
        layout, id = layout_of((Column(field, Kind.RAGGED, "int64"),)), next(self._numbers)
        commit = p.Commit(0, STREAM, 0, 64, layout.encoded, keys, tags, [0] * len(keys), True)
        commit.lengths = bytes(8 * len(keys))
        self.ask(inputs.Write(CALL, commit, Unit(id, len(keys), 64, place=Place(id, 0, 64, 0))))
        self.ask(inputs.Wake())


def put_beside_idle_streams(streams):
    job = Job()
    for number in range(streams):
        job.ask(p.Attach(CALL, f"idle{number}", ["t"]))
    while job.catalog.rota.touched:
        job.tick(0.0)
    return lambda: (job.put([0]), job.tick(0.0))


def three_steps_after_finish(ranks):
    job = Job()
    job.put(range(3 * ranks))
    job.ask(p.Finish(CALL, STREAM))
    seats = [job.join(fields=["x"], rank=rank, world_size=ranks) for rank in range(ranks)]
    for seat in seats:
        seat.want()
    leases = [seat.leases for seat in seats]

    def steps():
        for _ in range(3):
            for seat, held in zip(seats, leases, strict=True):
                seat.take(lease := min(held))
                seat.settle(lease, "ack")
                seat.want()
        assert job.stream.tasks["default"].ledger.acked == 3 * ranks

    return steps


def stats_with_absent_seats(seats):
    job = Job()
    job.join(fields=["x"], rank=0, world_size=seats // 8, replica_rank=0, replica_size=8).want()
    return job.stream.stats


def fields_one_at_a_time(fields):
    job = Job()
    job.put([0])
    job.join(fields=["never"])
    return lambda: [job.put([0], f"f{number}") for number in range(fields)]
