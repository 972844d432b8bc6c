import pytest

from tests.standin.fixtures import rig, runtime  # noqa: F401


@pytest.fixture
def device(rig):  # noqa: F811
    return rig.device
