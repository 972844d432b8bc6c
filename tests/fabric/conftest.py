import asyncio

import pytest

from streamq.errors import PathError
from streamq.net import fabric
from tests.standin.fixtures import runtime  # noqa: F401

pytest.register_assert_rewrite("tests.cluster.rig", "tests.fabric.helpers")

from tests.cluster.rig import cluster_of  # noqa: E402
from tests.fabric.helpers import Watch, give_cards_addresses  # noqa: E402


@pytest.fixture(scope="session")
def mooncake():
    try:
        return fabric.load()
    except PathError as error:
        pytest.skip(str(error))


@pytest.fixture
def watch(mooncake, monkeypatch):
    """What this process asks of the real Mooncake."""
    watch = Watch(mooncake.TransferEngine)
    monkeypatch.setattr(mooncake, "TransferEngine", watch.engine)
    return watch


@pytest.fixture
def card(runtime, monkeypatch):  # noqa: F811
    """A stand-in card whose memory Mooncake can address. Ask for it before the cluster, so that it outlasts clients."""
    give_cards_addresses(monkeypatch)
    return f"{runtime.vendor}:0"


@pytest.fixture(scope="module")
def _standing(mooncake, tmp_path_factory):
    async def start():
        await cluster.start(stores=1, fabric="tcp", memory="128MiB")
        await cluster.launch(cluster.hosts[2], join=cluster.address).ready()

    with cluster_of(4, tmp_path_factory.mktemp("fabric")) as cluster:
        asyncio.run(start())
        yield cluster


@pytest.fixture
async def shared(_standing, watch):
    """A catalog and a store on the fabric, a store that is not, and a host with none."""
    yield _standing
    for host in _standing.hosts:
        host.heal()
    await _standing.disconnect()
    _standing.check()
    assert not watch.engines, "a transfer engine has outlived its client"


@pytest.fixture
async def cluster(watch, no_leaks, tmp_path):
    """Three hosts, with nothing started."""
    with cluster_of(3, tmp_path) as cluster:
        yield cluster
        await cluster.disconnect()
