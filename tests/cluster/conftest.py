import asyncio

import pytest

from tests.standin.fixtures import rig, runtime  # noqa: F401

pytest.register_assert_rewrite("tests.cluster.rig")

from tests.cluster.rig import cluster_of  # noqa: E402


@pytest.fixture
async def cluster(no_leaks, tmp_path):
    """Four hosts, with nothing started."""
    with cluster_of(4, tmp_path) as cluster:
        yield cluster
        for host in cluster.hosts:
            host.heal()
        await cluster.disconnect()


@pytest.fixture(scope="module")
def _standing(tmp_path_factory):
    with cluster_of(4, tmp_path_factory.mktemp("cluster")) as cluster:
        asyncio.run(cluster.start(memory="256MiB"))
        yield cluster


@pytest.fixture
async def shared(_standing):
    """A catalog, two stores and a host with none, for the tests of a module that break nothing."""
    yield _standing
    await _standing.disconnect()
    _standing.check()
