"""These tests run real TransferQueue and real veRL. `scripts/test-verl` runs them."""

import contextlib
import importlib.util
import os
import subprocess
import sys
import tempfile

import psutil
import pytest

from examples.verl_cpu.job import PATIENCE
from tests.support.processes import RAY_TOKEN, ROOT

ENVIRONMENT = {
    **RAY_TOKEN,
    "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests/verl/site")]),
    "RAY_USAGE_STATS_ENABLED": "0",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "TQ_NUM_THREADS": "1",
    **PATIENCE,
}


@pytest.fixture(scope="session")
def environment():
    """The variables for a process that runs veRL or Ray. It skips the test where those cannot run."""
    if missing := [name for name in ("ray", "transfer_queue", "verl") if importlib.util.find_spec(name) is None]:
        pytest.skip(f"needs {', '.join(missing)}: run scripts/test-verl")
    if [name for name, interface in psutil.net_if_stats().items() if interface.isup] != ["lo"]:
        pytest.skip("Ray listens on every interface, so it needs a network namespace: run scripts/test-verl")
    return ENVIRONMENT


@pytest.fixture(scope="session")
def cluster(environment):
    """The environment of a job on a Ray cluster that was started with no word of streamq."""
    with tempfile.TemporaryDirectory(prefix="ray-") as directory, pytest.MonkeyPatch.context() as patch:
        for name, value in {**environment, "RAY_TMPDIR": directory}.items():
            patch.setenv(name, value)
        options = ["--head", "--num-cpus=16", "--include-dashboard=false", "--object-store-memory=100000000", "--block"]
        options += ["--no-monitor", "--include-log-monitor=false"]
        command = [sys.executable, "-u", "-m", "ray.scripts.scripts", "start", *options]
        variables = {**os.environ, "RAY_enable_worker_prestart": "0", "RAY_prestart_worker_first_driver": "0"}
        with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, text=True) as head:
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
