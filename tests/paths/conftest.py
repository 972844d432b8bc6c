import gc
import uuid

import pytest

from tests import support
from tests.standin.fixtures import rig, runtime  # noqa: F401

pytest.register_assert_rewrite("tests.paths.helpers")


@pytest.fixture
def card(rig):  # noqa: F811
    """The rig's first card, by name. Ask for it before any client, so that it outlasts them."""
    yield str(rig.device)
    if rig.runtime is not None:
        assert not rig.runtime.registered, "host memory is still pinned"


@pytest.fixture(autouse=True)
def no_leaks(request):
    """A real runtime keeps threads and sockets of its own, so on a card only streamq's threads are counted."""
    real = request.node.get_closest_marker("device") is not None
    before = support.resources()

    def left():
        return {item for item in support.resources() - before if not real or str(item[1]).startswith("streamq")}

    yield
    support.eventually_sync(lambda: not left() or (gc.collect() >= 0 and not left()), explain=left)


@pytest.fixture
async def kept(card, client):
    """A new stream of the shared engine that admits any task."""
    return await client.stream(f"s-{uuid.uuid4().hex[:8]}", keep=True)
