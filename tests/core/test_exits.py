"""Every process can exit, and no finalizer or exception stops a client's threads."""

import copy
import gc
import importlib
import logging
import os
import pickle
import signal
import threading
import uuid

import pytest
import torch

import streamq
from streamq import sync
from streamq.client.batch.resolve import MixedField
from streamq.client.read.from_disk import Unreadable
from streamq.client.write.permit import current_permit
from streamq.integrations.torch import StreamDataset
from streamq.protocol.messages import OnDisk
from tests.support import eventually_sync, serve
from tests.support.processes import freeze, python

SPECS = {"x": ((2,), torch.int64)}

LEFT_OPEN = """
import sys, torch
from streamq import sync
from streamq.integrations.torch import StreamDataset, StreamLoader

def suspended(address, name):
    with sync.start(memory="1MiB"), sync.connect(address) as sq:
        stream = sq.stream(name)
        with stream.consume(["x"], max_staleness=99) as batches, stream.reserve("r", {"x": ((2,), torch.int64)}):
            next(batches)
            try:
                with stream.pace(timeout=20):
                    yield
            finally:
                sq.stats()

def main(address, name):
    loaded = iter(StreamLoader(StreamDataset(name, ["x"], address=address, max_staleness=99)))
    next(loaded)
    data = iter(StreamDataset(name, ["x"], address=address, max_staleness=99))
    next(data)
    generator = suspended(address, name)
    next(generator)
    raise RuntimeError("the step failed")

main(*sys.argv[1:])
"""


def test_a_process_that_raises_with_everything_open_exits_and_its_batches_come_again(shared_address):
    with sync.connect(shared_address) as sq:
        stream, keys = sq.stream(uuid.uuid4().hex), [str(n) for n in range(12)]
        stream.put_many(keys, {"x": [torch.zeros(2, dtype=torch.int64)] * 12})
        result = python("-c", LEFT_OPEN, shared_address, stream.name, timeout=120)
        assert result.returncode == 1 and "the step failed" in result.stderr, result.stderr
        stream.finish()
        assert sorted(key for batch in stream.consume(["x"], timeout=30) for key in batch.keys) == sorted(keys)


def suspended(block, sq, stream):
    if block == "dataset":
        data = iter(StreamDataset(stream.name, ["x"], address=sq.address))
        yield next(data)
    elif block == "connect":
        with sync.connect(sq.address) as other, other.stream(stream.name).consume(["x"]) as batches:
            yield next(batches)
    elif block == "consume":
        with stream.consume(["x"]) as batches:
            yield next(batches)
    else:
        with stream.reserve("r", SPECS) if block == "reserve" else stream.pace(timeout=20):
            yield


def collect_in(pipe, address, block, thread):
    """The collector runs wherever memory is allocated. A profile function makes it run in the thread that is named."""
    gc.disable()
    logging.getLogger("asyncio").addFilter(lambda record: os._exit(2))
    armed, collected = [], threading.Event()

    def profile(*_):
        if armed and threading.current_thread().name == thread and threading.current_thread() in armed[0]:
            armed.clear()
            gc.collect()
            collected.set()

    threading.setprofile(profile)
    with sync.connect(address) as sq:
        stream = sq.stream(uuid.uuid4().hex)
        stream.put("a", {"x": torch.zeros(2, dtype=torch.int64)})
        if block == "pace":  # it needs to know how stale a sample may be
            with stream.consume(["x"], batch_size=8, max_staleness=1):
                pass
        before = set(threading.enumerate())
        cycle = [suspended(block, sq, stream)]
        next(cycle[0])
        cycle.append(cycle)
        del cycle
        own = {other for other in set(threading.enumerate()) - before if other.name == thread}
        armed.append(own or before)
        for other in own:  # an idle loop runs no Python
            if loop := getattr(getattr(other._target, "__self__", None), "_loop", None):
                loop.call_soon_threadsafe(int)
        sq.stats()
        assert collected.wait(20)
        eventually_sync(lambda: set(threading.enumerate()) <= before, explain=threading.enumerate)
        assert current_permit(stream._twin._channel, stream.name) is None
        stream.put("b", {"x": torch.zeros(2, dtype=torch.int64)})
        stream.finish()
        return sorted(key for batch in stream.consume(["x"], timeout=20) for key in batch.keys)


@pytest.mark.parametrize(
    ("block", "thread"),
    [(block, "streamq-loop") for block in ("reserve", "pace", "consume", "connect", "dataset")]
    + [(block, "streamq-prefetcher") for block in ("consume", "connect", "dataset")],
)
def test_a_suspended_generator_is_collected_in_one_of_streamqs_threads(spawn, shared_address, block, thread):
    assert spawn(collect_in, shared_address, block, thread).recv_sync(90) == ["a", "b"]


def test_an_exit_raised_in_the_loop_reaches_the_caller_and_the_loop_goes_on(no_leaks, shared_address):
    def tasks():
        yield "train"
        raise SystemExit(3)

    with sync.connect(shared_address) as sq:
        with pytest.raises(SystemExit):
            sq.stream("never", tasks=tasks())
        assert "never" not in sq.stats()["streams"]


def interrupted_while_opening(pipe, address):
    with sync.connect(address) as sq:
        stream, buffers = sq.stream("s"), sq.register_buffers([torch.empty(64)])
        stream.put("a", {"x": torch.ones(2)})
        pipe.send(None)
        pipe.recv()
        batches, main = stream.consume(["x"], into=buffers), threading.get_ident()

        def interrupt():
            eventually_sync(lambda: batches._cursor._state is not None)
            signal.pthread_kill(main, signal.SIGINT)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Thread(target=interrupt).start()
        with pytest.raises(KeyboardInterrupt), batches:
            pass
        pipe.send(None)
        with stream.consume(["x"], into=buffers, timeout=20) as again:
            return next(again).keys


def test_ctrl_c_while_a_consumer_opens_leaves_nothing_claimed(spawn):
    with serve("--memory", "8MiB") as engine:
        child = spawn(interrupted_while_opening, engine.address)
        child.recv_sync()
        freeze(engine.pid)
        child.send()
        child.recv_sync()
        engine.send_signal(signal.SIGCONT)
        assert child.recv_sync() == ["a"]


def echo(pipe):
    return pipe.recv()


def test_every_error_crosses_a_process(spawn):
    def family(kind):
        return {kind}.union(*map(family, kind.__subclasses__()))

    importlib.import_module("streamq.devices.device")
    location = OnDisk(*[b"/spill" if name == "path" else 0 for name in OnDisk.__struct_fields__])
    special = {MixedField: ("x", [[0], [1]]), Unreadable: (location, "gone")}
    errors = [kind(*special.get(kind, ("what happened", ["k"]))) for kind in family(streamq.StreamqError)]
    child = spawn(echo)
    child.send(errors)
    for others in (child.recv_sync(), map(copy.copy, errors), pickle.loads(pickle.dumps(errors, 0))):
        assert [(type(e), str(e), vars(e)) for e in others] == [(type(e), str(e), vars(e)) for e in errors]


SUBMITS_AND_ENDS = """
import sys, torch
from streamq import sync

stream = sync.connect(sys.argv[1]).stream(sys.argv[2])
for key in "abc":
    stream.submit(key, {"x": torch.rand(1 << 24)})
"""

OUTLIVES_MAIN = """
import sys, threading
from streamq import sync

def work():
    threading.main_thread().join()
    with sync.connect(sys.argv[1]) as sq:
        sq.stream(sys.argv[2]).put_many("a b c".split(), {"x": [1, 2, 3]})

threading.Thread(target=work).start()
"""


@pytest.mark.parametrize("program", [SUBMITS_AND_ENDS, OUTLIVES_MAIN], ids=["large_submits", "late_thread"])
def test_what_is_put_as_the_main_thread_ends_arrives(program):
    with sync.start(memory="512MiB") as sq:
        stream = sq.stream("s")
        result = python("-c", program, sq.address, "s", timeout=120)
        assert (result.returncode, result.stderr) == (0, "")
        assert sorted(stream.list_tags().tags) == ["a", "b", "c"]
