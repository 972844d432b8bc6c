import pytest

from tests.ray.cluster import ray_cluster
from tests.ray.driver import Job


@pytest.fixture(scope="package")
def cluster():
    """Two nodes, and a third host that is not one yet."""
    pytest.importorskip("ray", reason="it needs the ray extra")
    with ray_cluster() as cluster:
        yield cluster


@pytest.fixture(scope="package")
def job(cluster):
    with Job(cluster) as job:
        yield job
