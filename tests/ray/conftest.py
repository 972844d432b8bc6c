import pytest

from tests.ray.cluster import ray_cluster
from tests.ray.driver import Job


@pytest.fixture(scope="package")
def cluster():
    """Two nodes, and a third host that is not one yet."""
    pytest.importorskip("ray", reason="it needs the ray extra")
    as_in_older_releases = {"RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "1", "ASCEND_RT_VISIBLE_DEVICES": "3"}
    with ray_cluster(env=as_in_older_releases) as cluster:
        yield cluster


@pytest.fixture(scope="package")
def job(cluster):
    with Job(cluster) as job:
        yield job
