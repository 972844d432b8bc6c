import pytest

from tests.standin.fixtures import rig, runtime  # noqa: F401


def pytest_configure(config):
    config.addinivalue_line("markers", "device: runs on a real accelerator")


@pytest.fixture
def device(rig):  # noqa: F811
    return rig.device
