"""Rates, waits and bottlenecks. The catalog is told the time, so these figures are exact."""

import pytest

from streamq.engine.catalog import inputs
from streamq.engine.catalog.stream import Stream
from streamq.engine.catalog.unit import Unit
from streamq.engine.stats.activity import WINDOW_S, Activity
from streamq.engine.stats.bottlenecks import of_nodes, of_stream, ranked
from streamq.protocol import messages as p
from streamq.units.format import Column, Kind, layout_of
from tests.catalog.driver import Driver


class Job(Driver):
    def __init__(self):
        super().__init__(["train"])
        self.activity = Activity(self.catalog)
        self.cpu_s = 0.0
        self.activity.note({}, 0.0)

    def join(self, **options):
        return super().join(fields=["x", "reward"], task="train", **{"batch_size": 4, **options})

    def put(self, keys, *fields, tags=None):
        keys = list(map(str, keys))
        layout = layout_of(tuple(Column(name, Kind.RAGGED, "int64") for name in fields)).encoded
        commit = p.Commit(0, "s", 0, 64, layout, keys, tags, None, True)
        commit.lengths = bytes(8 * len(keys) * len(fields))
        self.ask(inputs.Write(0, commit, Unit(0, len(keys), 64)))

    def wait(self, seconds):
        for _ in range(seconds):
            self.tick(self.now + 1)
            assert self.activity.is_due
            self.activity.note({}, self.cpu_s)

    def recent(self):
        self.activity.stats({}, self.cpu_s)
        return self.activity.of_stream("s")

    def found(self):
        found = [*of_nodes(self.catalog, {}, self.activity.stats({}, self.cpu_s))]
        found = ranked([*found, *of_stream(self.stream, self.activity.of_stream("s"))])
        return [(one["kind"], one["text"].removeprefix("task 'train' of stream 's' ")) for one in found]


@pytest.fixture
def job():
    return Job()


def test_a_consumers_time_is_split_into_starving_landing_and_work(job):
    (consumer := job.join()).want()
    job.wait(4)
    job.put(range(4), "x", "reward")
    job.wait(1)
    consumer.take(1)
    job.wait(3)
    consumer.settle(1, "ack")
    totals = {"consumer_s": 8, "sample_wait_s": 4, "transfer_wait_s": 1}
    recent = {"acked_per_s": 0.5, "sample_wait_share": 0.5, "transfer_wait_share": 0.125}
    assert job.recent()["tasks"]["train"] == totals | recent
    assert (job.recent()["samples_written_per_s"], job.recent()["bytes_written_per_s"]) == (0.5, 8)
    consumer.leave()
    job.wait(WINDOW_S)
    assert job.recent()["tasks"]["train"] == totals | dict.fromkeys(recent, 0)


@pytest.mark.parametrize(
    "end",
    [
        lambda job, one: one.leave(),
        lambda job, one: one.want(False),
        lambda job, _: job.ask(p.Finish(0, "s")),
    ],
)
def test_a_wait_stops_counting_however_it_ends(job, end):
    (consumer := job.join()).want()
    job.wait(2)
    end(job, consumer)
    job.wait(2)
    assert job.recent()["tasks"]["train"]["sample_wait_s"] == 2


def test_the_bottleneck_follows_the_job(job):
    assert job.found() == []
    job.put([0], "x")
    assert job.found() == [("no_consumer", "has no consumer, and holds 1 sample")]
    (consumer := job.join()).want()
    job.wait(1)
    assert job.found() == [
        ("producers", "waits on producers: 0 of the 4 samples of a batch are ready, 1 lack 'reward'")
    ]
    job.put(range(1, 412), "x")
    assert job.found() == [("field", "waits on 'reward': 412 samples lack it")]
    job.put(range(412), "reward")
    job.wait(2)
    assert [kind for kind, _ in job.found()] == ["transfer"]
    consumer.take(1)
    job.wait(5)
    consumer.settle(1, "ack")
    assert job.found() == [("consumers", "is behind: it has 404 samples ready, and takes 0.5 a second")]
    job.cpu_s = 8
    assert job.found()[1] == ("engine", "the engine is busy: it uses 100% of a core")


def test_groups_that_never_fill_are_not_blamed_on_a_field(job):
    job.join(group_by="uid", group_size=2).want()
    job.put(range(4), "x", "reward", tags=[{"uid": number} for number in range(4)])
    job.wait(1)
    ((kind, text),) = job.found()
    assert kind == "batch" and "4 groups are incomplete" in text


def test_time_in_pace_is_counted_until_the_permit(job):
    job.ask(p.Pace(1, "s", None, 1), 9)
    job.wait(3)
    assert [kind for kind, _ in job.found()] == ["pace"]
    job.join(max_staleness=0)
    job.wait(3)
    assert (job.recent()["pace_wait_s"], job.recent()["pace_wait_share"]) == (4, 4 / 6)


def test_a_restore_is_no_burst_of_writes(job):
    job.wait(2)
    restored = Stream("s", [], job.catalog.clock)
    restored.samples_written = 1000
    job.ask(inputs.Install([restored], []))
    job.wait(2)
    assert job.recent()["samples_written_per_s"] == 0


def test_clients_cannot_name_paths_without_end(job):
    job.activity.count_read([(str(number), 1) for number in range(1000)])
    job.activity.count_read([("0", 2)])
    paths = job.activity.stats({}, 0)["paths"]
    assert len(paths) == 64 and (paths["0"]["reads"], paths["0"]["bytes"]) == (2, 3)
