"""Starting, finding and stopping the engine; its options; checkpoints and metrics."""

import json
import multiprocessing
import os
import threading
import urllib.request

import pytest
import torch

import streamq
from streamq.compat import settings
from streamq.compat import transfer_queue as tq
from tests.support import eventually_sync, python


@pytest.fixture(autouse=True)
def closed(no_leaks):
    yield
    tq.close()


def init(metrics=None, **options):
    verl_passes = {"storage_backend": "SimpleStorage", "SimpleStorage": {"total_storage_size": 1}, "MooncakeStore": {}}
    tq.init({"enable": True, "metrics": metrics, "backend": {**verl_passes, "StreamQ": {"memory": "16MiB", **options}}})


def test_children_attach_lazily_and_only_the_owner_stops_the_engine():
    with pytest.raises(ValueError, match=r"init\(\) first"):
        tq.kv_list()
    init()
    program = "from streamq.compat import transfer_queue as tq; tq.init(); tq.close(); "
    done = python("-c", program + "tq.kv_put('spawned', 'p', tag={})")
    assert (done.returncode, done.stderr) == (0, "")
    forked = multiprocessing.get_context("fork").Process(target=tq.kv_put, args=("forked", "p", None, {}))
    forked.start()
    forked.join()
    forked.close()
    assert list(tq.kv_list()["p"]) == ["spawned", "forked"]
    tq.close()
    tq.close()
    init()
    assert tq.kv_list() == {}


def _init_and_put(key, partition):
    tq.init()
    tq.kv_put(key, partition, tag={})


def test_a_child_finds_the_engine_that_only_its_parents_config_names(shared_address, part):
    init(address=shared_address)
    child = multiprocessing.get_context("fork").Process(target=_init_and_put, args=("a", part))
    child.start()
    child.join()
    child.close()
    assert tq.kv_list(part) == {part: {"a": {}}}


def test_a_child_of_a_ray_worker_starts_no_engine_of_its_own(monkeypatch):
    monkeypatch.setenv(settings.IN_WORKER, "1")
    with pytest.raises(streamq.UsageError, match="in its parent"):
        init()


def test_a_job_leaves_no_dead_metrics_endpoint_on_an_engine_that_outlives_it(shared_address):
    pytest.importorskip("prometheus_client")
    init({"enabled": True, "port": 0}, address=shared_address, job="metrics")
    assert tq.get_metrics_endpoint()
    tq.close()
    init(address=shared_address, job="metrics")
    assert tq.get_metrics_endpoint() is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"memroy": 1}, "no option 'memroy'"),
        ({"durable": True}, "data_dir"),
        ({"job": "a/b"}, "STREAMQ_JOB"),
        ({"metrics": {"enabled": 1, "port": -1}}, "port"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(streamq.UsageError, match=message):
        init(**options)


def test_options_come_from_the_environment_and_a_get_may_exceed_memory(monkeypatch, tmp_path):
    monkeypatch.setenv("STREAMQ_MEMORY", "4MiB")
    monkeypatch.setenv("STREAMQ_SPILL_DIR", str(tmp_path))
    tq.init()
    for row in range(40):
        tq.kv_put(str(row), "p", {"x": torch.full((65536,), float(row))})
    assert any(path.is_file() and path.stat().st_size for path in tmp_path.rglob("*"))
    got = tq.kv_batch_get(list(map(str, range(40))), "p")["x"]
    assert torch.equal(got.values(), torch.arange(40.0).repeat_interleave(65536))


def test_a_data_directory_makes_partitions_durable(tmp_path):
    init(data_dir=str(tmp_path), job="run")
    tq.kv_put("a", "p", {"x": torch.ones(1), "y": 1}, {"n": 1})
    assert tq.kv_put("a", "p", {"x": torch.tensor([7])}).fields == ["x", "y"]
    tq.close()
    init(data_dir=str(tmp_path), job="run")
    assert tq.kv_list() == {"p": {"a": {"n": 1}}} and tq.kv_batch_get("a", "p")["x"].values().tolist() == [7]


def test_a_load_replaces_all_state_with_that_of_one_moment(tmp_path):
    init()
    tq.kv_put("a", "emptied", tag={})
    tq.kv_clear("a", "emptied")
    stop = threading.Event()

    def produce():
        for row in range(10**6):
            tq.kv_put(str(row), "train", {"x": torch.tensor(row)}, {"row": row})
            if stop.is_set():
                break

    (producer := threading.Thread(target=produce)).start()
    try:
        eventually_sync(lambda: tq.kv_list("train"))
        for _ in range(2):
            tq.save_checkpoint(tmp_path / "deep" / "saved", metadata={"global_steps": 3})
    finally:
        stop.set()
        producer.join()
    assert json.loads((tmp_path / "deep/saved/metadata.json").read_text())["user_metadata"] == {"global_steps": 3}
    tq.kv_put("late", "train", tag={})
    tq.kv_put("late", "val", tag={})
    tq.load_checkpoint(tmp_path / "deep" / "saved")
    listing = tq.kv_list()
    rows = list(range(len(listing["train"])))
    assert listing == {"emptied": {}, "train": {str(row): {"row": row} for row in rows}}
    assert tq.kv_batch_get(list(listing["train"]), "train")["x"].tolist() == rows
    assert tq.kv_put("new", "val", {"x": 1}).fields == ["x"]


def test_a_checkpoint_that_cannot_be_loaded_changes_nothing(tmp_path):
    init()
    tq.kv_put("a", "p", tag={})
    with pytest.raises(FileNotFoundError):
        tq.load_checkpoint(tmp_path)
    (tmp_path / "controller_state.pkl").touch()
    with pytest.raises(streamq.StorageError, match="saved by TransferQueue"):
        tq.load_checkpoint(tmp_path)
    assert tq.kv_list() == {"p": {"a": {}}}
    tq.save_checkpoint(tmp_path)
    tq.load_checkpoint(tmp_path)
    assert (tmp_path / "controller_state.pkl.replaced").exists()


def test_the_metrics_endpoint_is_that_of_this_run(tmp_path):
    pytest.importorskip("prometheus_client")
    assert tq.get_metrics_endpoint() is None
    init({"enabled": True, "port": 0})
    tq.kv_put("a", "train", tag={})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
        f"http://{tq.get_metrics_endpoint()}/metrics"
    ) as page:
        assert 'streamq_samples{stream="train"} 1.0' in page.read().decode()
    tq.save_checkpoint(os.fspath(tmp_path))
    tq.close()
    init()
    tq.load_checkpoint(tmp_path)
    assert tq.get_metrics_endpoint() is None


_FILLS_THE_STORE = """
import itertools, streamq, torch
from streamq.compat import transfer_queue as tq
try:
    for key in map(str, itertools.count()):
        tq.kv_put(key, "train", {"x": torch.rand(1 << 18)})
except streamq.CapacityError:
    tq.kv_put("0", "train", tag={"status": "failure"})
    print(len(tq.kv_list()["train"]))
"""


def test_a_put_that_a_worker_gives_up_on_reaches_the_trainer_that_polls():
    """Like veRL's, this worker sets up no logging, and turns the error into a tag."""
    init(full_timeout=2)
    worker = python("-c", _FILLS_THE_STORE)
    assert worker.returncode == 0 and worker.stderr.count("streamq: puts are waiting, as the engine is full") == 1
    with pytest.raises(streamq.CapacityError, match=r"could not put into partition 'train'.*raise memory="):
        tq.kv_list()
    assert len(tq.kv_list()["train"]) == int(worker.stdout)
