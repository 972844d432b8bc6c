"""The rules that judge a run as a whole can each fail. A stand-in takes the cluster's place."""

import io
import time
from types import SimpleNamespace

import pytest

from soak import events as e
from soak.checker import Checker
from soak.plan import JOB, NODES, STREAMS, Settings
from soak.run import Run


def verdict(
    log,
    *,
    nodes=NODES,
    samples=0,
    memory=0,
    spilled=0,
    status=None,
    moves=True,
    text="",
    steps=True,
    held=0,
    paced=0,
    acked=0,
    draining=False,
):
    checker = Checker()
    if steps:
        checker.job.idlers = lambda _: []
    job = {"samples": 0, "samples_being_made": paced, "tasks": {"train": {"held": held, "acked": acked, "dropped": {}}}}
    node = {"pid": 1, "memory": {"used_bytes": memory}, "spill": {"used_bytes": spilled, "written_bytes": 0}}
    cluster = {"draining_nodes": [], "awaited_units": 0, "units_short_of_replicas": 0}
    cluster["nodes"] = dict.fromkeys(range(nodes), node)
    stats = {"engine": {"pid": 1}, "cluster": cluster, "streams": {"plain": {"samples": samples}, JOB: job}}

    def reap():  # it is called at every step
        checker.apply(e.Observed("observer", "", time.monotonic(), stats))
        checker.progressed.update(("worker", stream) for stream in STREAMS if moves)
        return None if draining and not worker.draining else status

    log.write_text(text)
    worker = SimpleNamespace(name="worker", role="producer", pid=None, log=log, reap=reap, signal=lambda _: None)
    worker.draining = draining
    rig = SimpleNamespace(
        settings=Settings(seed=0, minutes=0, rate=100, faults_per_minute=0, patience=0.01),
        checker=checker,
        line=e.Line(),
        processes=[worker],
        logs=[log],
        having=lambda *roles: [worker] * (worker.role in roles),
        started_at=time.monotonic(),
        **dict.fromkeys(["start_nodes", "start_workers", "finish_streams", "start", "ended"], lambda *_: None),
    )
    return [violation["kind"] for violation in Run(rig, io.StringIO()).run()["violations"]]


@pytest.mark.parametrize(
    ("wrong", "kinds"),
    [
        ({}, []),
        ({"nodes": NODES - 1}, ["hang"]),
        ({"moves": False}, ["hang"]),
        ({"steps": False}, ["hang"]),
        ({"acked": 1}, ["miscount"]),
        ({"held": 1}, ["leak"]),
        ({"paced": 1}, ["leak"]),
        ({"status": -9}, ["crash"]),
        ({"status": 0}, ["crash"]),
        ({"status": 0, "draining": True}, []),
        ({"status": 1, "draining": True}, ["failed drain"]),
        ({"status": -15, "draining": True}, ["crash"]),
        ({"samples": 1}, ["leak"]),
        ({"memory": 64}, ["leak"]),
        ({"spilled": 4096}, ["leak"]),
        ({"text": "Traceback (most recent call last):"}, ["traceback"]),
    ],
    ids=str,
)
def test_a_run_is_judged(tmp_path, wrong, kinds):
    assert verdict(tmp_path / "worker.log", **wrong) == kinds
