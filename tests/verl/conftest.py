"""These tests run real TransferQueue and real veRL on one Ray cluster. `scripts/test-verl` runs them."""

import contextlib
import importlib.util
import os
import subprocess
import sys
import tempfile

import psutil
import pytest

from tests.support.processes import RAY_TOKEN, ROOT

ENVIRONMENT = {
    **RAY_TOKEN,
    "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests/verl/site")]),
    "RAY_USAGE_STATS_ENABLED": "0",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "TQ_NUM_THREADS": "1",
    # On a loaded machine, Ray's workers must not yield to everything else, and nothing is dead for being slow.
    "RAY_worker_niceness": "0",
    "RAY_worker_register_timeout_seconds": "600",
    "RAY_raylet_start_wait_time_s": "300",
    "RAY_agent_register_timeout_ms": "300000",
    "RAY_health_check_failure_threshold": "100",
    "RAY_memory_monitor_refresh_ms": "0",
    "TQ_STORAGE_HANDSHAKE_TIMEOUT": "300",
    "TQ_STORAGE_HANDSHAKE_MAX_RETRIES": "300",
    "TQ_DATA_UPDATE_RESPONSE_TIMEOUT": "300",
}


@pytest.fixture(scope="session")
def cluster():
    """The environment of a job on a Ray cluster that was started with no word of streamq."""
    if missing := [name for name in ("ray", "transfer_queue", "verl") if importlib.util.find_spec(name) is None]:
        pytest.skip(f"needs {', '.join(missing)}: run scripts/test-verl")
    if [name for name, interface in psutil.net_if_stats().items() if interface.isup] != ["lo"]:
        pytest.skip("Ray listens on every interface, so it needs a network namespace: run scripts/test-verl")
    with tempfile.TemporaryDirectory(prefix="ray-") as directory, pytest.MonkeyPatch.context() as patch:
        for name, value in {**ENVIRONMENT, "RAY_TMPDIR": directory}.items():
            patch.setenv(name, value)
        options = ["--head", "--num-cpus=16", "--include-dashboard=false", "--object-store-memory=100000000", "--block"]
        options += ["--no-monitor", "--include-log-monitor=false"]
        command = [sys.executable, "-u", "-m", "ray.scripts.scripts", "start", *options]
        environment = {**os.environ, "RAY_enable_worker_prestart": "0", "RAY_prestart_worker_first_driver": "0"}
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as head:
            try:
                assert any("Ray runtime started" in line for line in head.stdout)
                patch.setenv("RAY_ADDRESS", "auto")
                yield dict(os.environ)
            finally:
                for process in (*psutil.Process(head.pid).children(recursive=True), head):
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.kill()


@pytest.fixture(scope="session")
def ray(cluster):
    """This process is a driver too."""
    import ray

    ray.init(log_to_driver=False)
    yield ray
    ray.shutdown()
