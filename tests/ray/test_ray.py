"""One Ray cluster and one job serve all of these. What `job` is given runs in the driver, on node 0."""

import contextlib
import json
import os
import secrets
from types import SimpleNamespace

import psutil
import pytest

import streamq
from tests.ray import submitting
from tests.ray.driver import Job
from tests.support import eventually_sync
from tests.support.manual import block

programs = pytest.importorskip("tests.ray.programs", reason="it needs the ray extra")
on = programs.on


def ours(cluster):
    """The command lines of streamq's engines and actors."""
    lines = []
    for process in (process for number in cluster.nodes for process in cluster.processes(number)):
        with contextlib.suppress(psutil.NoSuchProcess):
            lines.append(" ".join(process.cmdline()))
    return [line for line in lines if "streamq-engine" in line or "ray::Streamq" in line]


def assert_nothing_is_left(cluster, spill_dir=None):
    eventually_sync(lambda: not ours(cluster), 60, explain=lambda: ours(cluster))
    eventually_sync(lambda: not (spill_dir and list(spill_dir.iterdir())))


def test_a_program_moves_to_ray_with_one_changed_line(cluster, job, tmp_path):
    assert job(programs.one_host_program, streamq.start, 0, spill_dir=tmp_path) == 48
    _, sent = cluster.hosts[1].traffic()
    assert job(programs.one_host_program, programs.start_on_ray, 1, spill_dir=tmp_path) == 48
    assert cluster.hosts[1].traffic()[1] - sent > 48 << 20
    assert_nothing_is_left(cluster, tmp_path)
    assert "integrations.ray.start" in job(programs.failure_of, programs.attach)


def test_the_manual_starts_it_and_a_worker_finds_its_own_store(cluster, job):
    starting, connecting = block("cluster.md", "# was streamq.start"), block("cluster.md", "or streamq.sync.connect()")
    assert job(programs.as_in_the_manual, starting, connecting) == cluster.hosts[1].ip


def test_bad_options_are_named_and_leave_nothing_running(cluster, job):
    assert "UsageError: memory=" in job(programs.failure_of, programs.launch, memory="1")
    assert "UsageError: start_timeout=" in job(programs.failure_of, programs.launch, start_timeout=0)
    failure = job(programs.failure_of, programs.launch, spill_dir="/dev/null/spill")
    assert f"on node {cluster.hosts[0].ip}" in failure and "/dev/null/spill" in failure
    assert_nothing_is_left(cluster)


def test_a_start_that_is_cancelled_leaves_nothing_running(cluster, job):
    assert job(programs.cancel_a_start) is False
    assert_nothing_is_left(cluster)


def test_a_store_on_ascends_fabric_sees_its_nodes_cards(job):
    assert job(on, 0, os.getenv, "ASCEND_RT_VISIBLE_DEVICES") == ""
    assert job(programs.npus_seen_by_a_store, "ascend") == "3"


def test_the_switch_reaches_a_job_that_a_script_submits(cluster, tmp_path):
    (driver := tmp_path / "driver.py").write_text(submitting.DRIVER)
    command = ["-m", "streamq", "run", "--message-queue", "--", "sh", "-c", submitting.SCRIPT, "sh", driver]
    env = {"STREAMQ_MEMORY": "8MiB", "STREAMQ_TOKEN": "secret", "RAY_JOB_SUBMIT_HOOK": "tests.ray.submitting.own_hook"}
    with submitting.job_server(cluster.hosts[0]) as jobs:
        assert "own hook: python3" in submitting.output_of(
            cluster, *command, env={**env, "RAY_ADDRESS": "", "no_proxy": "*"}
        )
    (job,) = jobs
    assert "secret" not in str(job)
    log = submitting.output_of(cluster, "-c", job["entrypoint"], program="/bin/sh", env=job["runtime_env"]["env_vars"])
    (line,) = [line for line in log.splitlines() if line.startswith("saw ")]
    assert json.loads(line[4:]) == [["it's one $word"], *[[True, True, "8MiB", "1"]] * 2]


@pytest.fixture(scope="class")
def running(cluster, job, tmp_path_factory):
    """Two actors launch it at once, from inside their event loops."""
    token, data_dir = secrets.token_hex(16), tmp_path_factory.mktemp("data")
    (first, address), (second, same) = job(programs.launch_everywhere, memory="32MiB", data_dir=data_dir, token=token)
    assert first != second and address == same
    yield SimpleNamespace(token=token, address=address, catalog=int(second), store=int(first))
    assert job(on, int(second), programs.stop) is False
    assert_nothing_is_left(cluster)


@pytest.mark.usefixtures("running")
class TestRunning:
    def test_only_its_starter_stops_it_and_a_second_start_is_refused(self, job, running):
        assert job(on, running.store, programs.stop) is True
        assert "started streamq already" in job(programs.failure_of, programs.start_blocking)

    @pytest.mark.parametrize("attach", [programs.attach, programs.attach_blocking, programs.attach_in_a_fork])
    def test_a_worker_gets_its_own_nodes_store_with_no_address(self, cluster, job, attach):
        assert [job(on, number, attach) for number in (0, 1)] == [host.ip for host in cluster.hosts[:2]]

    def test_a_worker_needs_no_token_for_tcp_but_an_outsider_does(self, cluster, job, running):
        assert job(on, 1, programs.attach, paths=["tcp"]) is None
        assert job(on, 1, programs.attach, running.address) == cluster.hosts[1].ip
        with cluster.hosts[2].entered():
            with streamq.sync.connect(running.address, token=running.token) as sq:
                assert len(sq.stats()["cluster"]["nodes"]) == 2
            with pytest.raises(streamq.AuthError), streamq.sync.connect(running.address):
                pass

    def test_another_address_is_not_taken_for_the_jobs(self, job):
        assert "no engine answers at ipc://@other" in job(programs.failure_of, programs.attach, "ipc://@other")

    @pytest.mark.parametrize("role", ["store", "catalog"])
    @pytest.mark.parametrize("whom", ["engine", "actor"])
    def test_what_dies_is_restarted(self, cluster, job, running, role, whom):
        number = getattr(running, role)
        ip = cluster.hosts[number].ip
        assert job(programs.outlive, number, ip, whom) == ip
        assert job(on, 1, programs.launch) == (False, running.address)

    def test_a_node_that_joins_gets_a_store_can_be_idle_and_hands_over_when_it_is_drained(self, cluster, job):
        ip = cluster.hosts[2].ip
        cluster.add(2)
        try:
            assert job(programs.in_a_task, 2, programs.attach_blocking) == ip
            assert len(job(programs.nodes)) == 3
            eventually_sync(lambda: ip not in job(programs.nodes) and job(programs.status, ip) == "IDLE", 120)
            keys = job(programs.in_a_task, 2, programs.produce_blocking, "drained")
            eventually_sync(lambda: job(programs.nodes)[ip]["memory"]["used_bytes"] > 8 << 20)
            job(programs.preempt, ip)
            eventually_sync(lambda: job(programs.status, ip) == "DEAD", 120)
        finally:
            cluster.remove(2)
        assert job(programs.consume, None, "drained") == keys
        assert job(on, 1, programs.produce, None, "after") == job(programs.consume, None, "after")

    def test_the_token_and_its_key_show_nowhere(self, cluster, job, running):
        key, seen = job(programs.key), [job(programs.what_ray_shows).encode()]
        seen += [path.read_bytes() for path in cluster.directory.rglob("*") if path.is_file()]
        for process in (process for number in cluster.nodes for process in cluster.processes(number)):
            with contextlib.suppress(psutil.NoSuchProcess):
                seen.append(repr([process.cmdline(), process.environ()]).encode())
        assert b"StreamqSupervisor" in seen[0]
        for secret in (running.token.encode(), key, key.hex().encode(), repr(key)[2:-1].encode()):
            assert not any(secret in text for text in seen)

    def test_a_killed_job_leaves_nothing_and_spares_another_jobs_engine(self, cluster, job, tmp_path):
        with Job(cluster, number=1) as doomed:
            assert doomed(programs.start_blocking_for_good, memory="8MiB", spill_dir=tmp_path) == [range(3)]
            doomed(programs.produce, None, "spilled", 16)
            assert list(tmp_path.glob("*/*.seg")) and len(ours(cluster)) == 8
            with pytest.raises(EOFError):
                doomed(programs.die)
        eventually_sync(lambda: len(ours(cluster)) == 4, 60, explain=lambda: ours(cluster))
        eventually_sync(lambda: not list(tmp_path.iterdir()))
        assert len(job(programs.nodes)) == 2
