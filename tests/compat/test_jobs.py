"""Jobs of the drop-in that share an engine or a data directory. Each is a process with no attached parent."""

import multiprocessing
import runpy
import shutil
import sys
import uuid
from pathlib import Path

import pytest
import torch

import streamq
import streamq.sync
from streamq.client.connection.link import Endpoint, reconnect
from streamq.compat import transfer_queue as tq
from streamq.compat.transfer_queue.lifecycle import attached
from streamq.engine.catalog import inputs, ownership
from streamq.engine.catalog.catalog import Catalog
from streamq.protocol import messages as p
from tests.durability.server import server  # noqa: F401
from tests.support import eventually_sync, python

OLD = Path(__file__).parents[1] / "durability" / "fixtures" / "v1" / "drop_in"


def _obey(pipe, options):
    tq.init({"backend": {"StreamQ": options}})
    while True:
        function, args = pipe.recv()
        try:
            pipe.send(function(*args))
        except streamq.StreamqError as error:
            pipe.send(type(error))


class Job:
    def __init__(self, child):
        self.child = child

    def __call__(self, function, *args):
        self.child.send((function, args))
        return self.child.recv_sync()


@pytest.fixture
def job(spawn):
    return lambda **options: Job(spawn(_obey, options))


def put(key, value, partition="train"):
    tq.kv_put(key, partition, {"x": torch.tensor(value)})


def contents():
    listing = tq.kv_list()
    return {(name, key): tq.kv_batch_get(key, name)["x"].item() for name, keys in listing.items() for key in keys}


def clear():
    tq.get_client().clear_partition("train")


def put_in_a_fork():
    (forked := multiprocessing.get_context("fork").Process(target=put, args=("forked", 1))).start()
    forked.join()


def put_in_children():
    put_in_a_fork()
    program = "from streamq.compat import transfer_queue as tq; import torch; tq.init(); "
    return python("-c", program + "tq.kv_put('fresh', 'train', {'x': torch.tensor(2)}); tq.close()").stderr


def streams(address):
    with streamq.sync.connect(address) as sq:
        return sq.streams()


def test_two_jobs_on_one_engine_keep_apart_and_leave_nothing(server, job, tmp_path):  # noqa: F811
    a, b = job(address=server.address), job(address=server.address)
    a(put, "k", 1), b(put, "k", 2.5), b(put, "only", 3, "val")
    assert a(contents) == {("train", "k"): 1}
    a(tq.save_checkpoint, tmp_path / "a")
    b(put, "later", 4.5), a(clear), a(put, "late", 5, "val")
    a(tq.load_checkpoint, tmp_path / "a")
    of_b = {("train", "k"): 2.5, ("train", "later"): 4.5, ("val", "only"): 3}
    assert (a(contents), b(contents)) == ({("train", "k"): 1}, of_b)
    assert a(put_in_children) == ""
    assert a(contents) == {("train", "k"): 1, ("train", "forked"): 1, ("train", "fresh"): 2}
    a(tq.close)
    for resumed in job(address=server.address), job(memory="16MiB"):
        assert resumed(contents) == {}
        resumed(tq.load_checkpoint, tmp_path / "a")
        assert resumed(contents) == {("train", "k"): 1}
        resumed(tq.close)
    assert b(contents) == of_b
    b(tq.close)
    assert streams(server.address) == []


def test_jobs_share_if_they_give_one_name(server, job):  # noqa: F811
    first, other = job(address=server.address, job="run 1"), job(address=server.address, job="shared")
    first(put, "k", 1), first(tq.close)
    assert job(address=server.address, job="run 1")(contents) == {("train", "k"): 1}
    assert other(contents) == {}
    assert other(put, "k", 2, "transfer_queue/run 1/train") is streamq.UsageError


def test_the_next_job_on_a_data_directory_starts_empty(job, tmp_path):
    killed = job(data_dir=str(tmp_path), memory="16MiB")
    killed(put, "k", 1)
    killed.child.kill()
    following = job(data_dir=str(tmp_path), memory="16MiB")
    assert following(contents) == {}
    following(tq.close)


def test_a_job_keeps_its_partitions_through_its_engines_restart(server, job):  # noqa: F811
    a = job(address=server.address, durable=True)
    a(put, "k", 1)
    server.kill()
    server.start()
    assert a(contents) == {("train", "k"): 1}
    a(tq.close)
    assert streams(server.address) == []


def test_what_the_first_release_stored_can_be_loaded_or_asked_for(server, job, tmp_path):  # noqa: F811
    expected, old = {("train", "a"): 1, ("val", "b"): 2}, shutil.copytree(OLD, tmp_path / "old")
    resumed = job(address=server.address)
    resumed(tq.load_checkpoint, old / "checkpoint")
    assert resumed(contents) == expected
    for options, found in ({}, {}), ({"job": "shared"}, expected):
        after = job(data_dir=str(old / "data"), memory="16MiB", **options)
        assert after(contents) == found
        after(tq.close)


def _overfill():
    tq.kv_put("huge", "train", {"x": torch.zeros(1 << 20)})


def test_a_put_that_finds_no_room_ends_no_other_job(server, job):  # noqa: F811
    worker, trainer = (job(address=server.address, job="a") for _ in range(2))
    other = job(address=server.address)
    assert trainer(contents) == other(contents) == {}
    assert worker(_overfill) is streamq.CapacityError
    assert (other(contents), trainer(contents)) == ({}, streamq.CapacityError)


def _serve_hastily(pipe, address):
    ownership.LINGER_S = ownership._LOOK_EVERY_S = 0
    sys.argv[1:] = ["serve", "--listen", address, "--memory", "16MiB"]
    runpy.run_module("streamq", run_name="__main__")


def test_the_engine_frees_a_killed_jobs_streams(job, spawn):
    spawn(_serve_hastily, address := f"ipc://@streamq-test-{uuid.uuid4().hex}")
    reconnect(Endpoint(address, 100), give_up=bool).close()
    killed, live, named = job(address=address), job(address=address), job(address=address, job="kept")
    for each in live, named:
        each(put, "k", 1)
    before = streams(address)
    killed(put, "k", 1)
    killed.child.kill(), named.child.kill()
    eventually_sync(lambda: len(streams(address)) == 4)
    assert set(streams(address)) <= set(before) and live(contents) == {("train", "k"): 1}


def test_a_job_whose_clients_come_back_in_time_keeps_its_streams():
    catalog, name = Catalog("c", None), "transfer_queue/~1/train"
    catalog.handle(1, p.Attach(1, name), 0)
    catalog.handle(1, p.Bye(0), 0)
    for now in 0, ownership.LINGER_S - 10:
        catalog.handle(0, inputs.Tick(), now)
    catalog.handle(2, inputs.Reopen({name: catalog.streams[name].id}), now)
    catalog.handle(0, inputs.Tick(), 10 * ownership.LINGER_S)
    assert list(catalog.streams) == [name]


def test_a_deserted_jobs_durable_streams_are_kept_for_an_hour():
    catalog, name = Catalog("c", None), "transfer_queue/~1/train"
    catalog.handle(1, p.Attach(1, name, durable=True), 0)
    catalog.handle(1, p.Bye(0), 0)
    for now in 0, 3590, 3600:
        assert list(catalog.streams) == [name]
        catalog.handle(0, inputs.Tick(), now)
    assert not catalog.streams


def _be_impatient():
    link = attached().client._channel.link
    link.endpoint = link.endpoint._replace(timeout_s=0.1)


def test_init_after_a_long_outage_goes_on_with_the_same_job(server, job):  # noqa: F811
    a, conf = job(address=server.address, durable=True), {"backend": {"StreamQ": {"address": server.address}}}
    a(put, "k", 1), a(_be_impatient)
    server.kill()
    assert a(contents) is a(tq.init, conf) is streamq.EngineUnavailable
    server.start()
    a(tq.init, conf)
    a(put_in_a_fork)
    assert a(contents) == {("train", "k"): 1, ("train", "forked"): 1}
    a(tq.close)
    assert streams(server.address) == []


def _job_name():
    return attached().job


def test_a_process_that_outlives_its_job_is_told(server, job):  # noqa: F811
    first = job(address=server.address)
    worker = job(address=server.address, job=first(_job_name))
    assert worker(contents) == {}
    first(tq.close)
    worker(tq.kv_list)  # the engine's notice comes before this answer
    assert worker(put, "k", 1) is worker(contents) is streamq.UsageError
    assert streams(server.address) == []
