import uuid

import pytest

from streamq.compat import transfer_queue


@pytest.fixture(scope="module")
def tq(shared_address):
    """The drop-in, attached to the shared engine."""
    transfer_queue.init({"backend": {"StreamQ": {"address": shared_address}}})
    yield transfer_queue
    transfer_queue.close()


@pytest.fixture
def part():
    return f"p-{uuid.uuid4().hex[:8]}"
