"""Fixtures for every suite. An `async def` test runs on asyncio with no marker."""

import contextlib
import gc
import inspect
import signal
import uuid

import pytest
from hypothesis import HealthCheck, settings

import streamq

pytest.register_assert_rewrite("tests.support", "tests.catalog.model")

from tests import support  # noqa: E402

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


# A shell's background job starts with SIGINT ignored, and the programs under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# These files run each case on two stand-in cards, which share nearly all their code.
_ON_BOTH_STANDINS = {"test_contract.py", "test_hbm.py", "test_links.py"}


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="also run the tests that CI has no time for")
    parser.addoption("--seeds", type=int, default=4, help="runs of the catalog's state machine, per case")


def _is_thorough(item):
    return item.get_closest_marker("thorough") or (item.path.name in _ON_BOTH_STANDINS and "standin-cuda" in item.name)


def pytest_collection_modifyitems(config, items):
    """Long files start first, or one of them would still be running when the other workers have nothing left."""
    if not config.getoption("thorough"):
        config.hook.pytest_deselected(items=list(filter(_is_thorough, items)))
        items[:] = [item for item in items if not _is_thorough(item)]
    items.sort(key=lambda item: item.path.parent.name not in ("ray", "soak", "paths", "cluster"))


def pytest_collection_finish():
    gc.freeze()  # many tests collect garbage, and each time would walk all of torch


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem(collector, name, obj):
    if collector.istestfunction(obj, name) and inspect.iscoroutinefunction(obj):
        pytest.mark.anyio(obj)
    return (yield)


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


@pytest.fixture
def no_leaks():
    """The test leaves no thread, socket or engine behind."""
    before = support.resources()
    yield
    if support.resources() - before:
        support.eventually_sync(
            lambda: gc.collect() >= 0 and not support.resources() - before, explain=support.resources
        )


@pytest.fixture
async def start(no_leaks):
    """`await start(**options)` gives a client of a new engine, whose accounts are checked after the test."""
    clients = []
    async with contextlib.AsyncExitStack() as stack:

        async def start(memory="64MiB", **options):
            clients.append(await stack.enter_async_context(streamq.start(memory=memory, **options)))
            return clients[-1]

        yield start
        for client in clients:
            support.check_accounts(await client.stats())


@pytest.fixture
async def sq(start):
    """A client of a new engine of 64 MiB."""
    return await start()


@pytest.fixture(scope="session")
def shared_address():
    """One engine for all the tests that need no more than a stream of their own."""
    with support.serve("--memory", "512MiB") as engine:
        yield engine.address


@pytest.fixture
async def client(no_leaks, shared_address):
    """A new client of the shared engine."""
    async with streamq.connect(shared_address) as client:
        yield client
        support.check_accounts(await client.stats())


@pytest.fixture
async def stream(client):
    """A new stream of the shared engine, with no option set. It is much quicker to get than `sq`."""
    return await client.stream(f"s-{uuid.uuid4().hex[:8]}")


@pytest.fixture
def spawn(no_leaks):
    """`spawn(function, *args)` runs `function(pipe, *args)`, async or not, in a process that ends with the test."""
    with contextlib.ExitStack() as children:
        yield lambda function, *args: children.enter_context(support.Child(function, *args))
