"""Fixtures that run a test on both stand-ins and on each real card. Import `rig` and `runtime` in a conftest."""

import asyncio
import contextlib
import dataclasses
import inspect
import multiprocessing

import pytest

from streamq.devices import list_devices, open_device
from tests import standin

STANDINS = ["standin-cuda", "standin-npu"]


@dataclasses.dataclass
class Rig:
    name: str  # "standin-npu", or a real card such as "cuda:0"
    runtime: standin.Runtime | None
    _children: contextlib.ExitStack

    @property
    def device(self):
        return open_device(self.name if self.runtime is None else f"{self.runtime.vendor}:0")

    @property
    def other(self):
        """A second card of the same vendor. Skips the test if there is none."""
        others = [card for card in list_devices() if card.vendor is self.device.vendor and card is not self.device]
        return others[0] if others else pytest.skip("needs two cards")

    def spawn(self, function, *args):
        """Run `function(pipe, *args)`, async or not, in a process with the same cards."""
        return self._children.enter_context(Child(function, *args, vendor=self.runtime and self.runtime.vendor))


class Child:
    """A real process, joined to the test by a pipe. It must end cleanly and break no rule, unless it is killed."""

    def __init__(self, function, *args, vendor=None):
        # A fork server that has imported torch, and used no device, saves each child a second or two.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch", "pytest", "streamq.sync", "tests.support"])
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_child, args=(vendor, function, theirs, args), daemon=True)
        self._process.start()
        self.pid, self._expected = self._process.pid, 0
        theirs.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._pipe.close()
        self._process.join(30)
        code, expected = self._process.exitcode, self._expected
        self.kill()
        assert code == expected, f"the child ended with {code}"

    def send(self, value):
        self._pipe.send(value)

    def recv(self):
        assert self._pipe.poll(300), "the child is silent"
        return self._pipe.recv()

    def kill(self):
        self._process.kill()
        self._process.join()
        self._expected = self._process.exitcode


def _child(vendor, function, pipe, args):
    with standin.install(vendor) if vendor else contextlib.nullcontext(), contextlib.suppress(EOFError):
        if inspect.iscoroutine(result := function(pipe, *args)):
            asyncio.run(result)


@pytest.fixture(params=STANDINS + [pytest.param(str(card), marks=pytest.mark.device) for card in list_devices()])
def rig(request):
    name = request.param
    with standin.install(name.removeprefix("standin-")) if name in STANDINS else contextlib.nullcontext() as runtime:  # noqa: SIM117
        with contextlib.ExitStack() as children:
            yield Rig(name, runtime, children)


@pytest.fixture(params=["cuda", "npu"])
def runtime(request):
    """The stand-ins alone, for tests that need their switches, counts or lateness."""
    with standin.install(request.param) as installed:
        yield installed
