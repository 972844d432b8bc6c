"""Every process of a Ray job ends up on the engine that the first `init` chose, or is told why it cannot."""

import multiprocessing
import os
import subprocess
import sys

import pytest

from streamq.compat import settings
from streamq.compat import transfer_queue as tq
from streamq.errors import UsageError


def put(key):
    tq.init()
    tq.kv_put(key, "one-engine", tag={})


def put_here_and_in_a_child():
    put("worker")
    child = multiprocessing.get_context("fork").Process(target=put, args=("child",))
    child.start()
    child.join()
    tq.close()


def test_a_worker_and_its_child_find_an_engine_that_only_the_drivers_config_names(ray, shared_address):
    tq.init({"backend": {"StreamQ": {"address": shared_address}}})
    try:
        ray.get(ray.remote(put_here_and_in_a_child).remote())
        assert list(tq.kv_list().get("one-engine", ())) == ["worker", "child"]
    finally:
        tq.close()
    with pytest.raises(UsageError, match=r"init\(\) first"):
        tq.kv_list()


def test_a_worker_that_cannot_reach_the_drivers_embedded_engine_starts_no_other(ray, monkeypatch):
    from streamq.integrations.ray import is_running

    monkeypatch.setenv(settings.IN_WORKER, "1")
    monkeypatch.setenv(settings.PARENTS_ENGINE, f"ipc://@streamq-test-on-another-node-{os.getpid()}")
    with pytest.raises(UsageError, match=r"after ray\.init"):
        tq.init()
    assert not is_running()


_ANOTHER_RAY_JOB = """
import ray
from streamq.compat import transfer_queue as tq
ray.init(log_to_driver=False)
tq.init({{"backend": {{"StreamQ": {{"address": {!r}}}}}}})
tq.kv_put("theirs", "one-engine", tag={{}})
print(ray.get(ray.remote(lambda: tq.kv_list()).remote()))
tq.close()
"""


def test_another_ray_job_on_the_same_engine_has_its_own_keys(ray, cluster, shared_address):
    tq.init({"backend": {"StreamQ": {"address": shared_address}}})
    try:
        put("ours")
        command = [sys.executable, "-c", _ANOTHER_RAY_JOB.format(shared_address)]
        assert subprocess.check_output(command, env=cluster, text=True).strip() == "{'one-engine': {'theirs': {}}}"
        assert tq.kv_list() == {"one-engine": {"ours": {}}}
    finally:
        tq.close()
