"""The torch dataset, alone and with workers."""

import os
import signal
import uuid
from contextlib import nullcontext

import pytest
import torch
from torch.utils.data import DataLoader

import streamq
from streamq.integrations.torch import StreamDataset, StreamLoader
from tests.support import eventually_sync

pytestmark = pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")


class Rig:
    def __init__(self, sq):
        self.sq, self.stream = sq, sq.stream(uuid.uuid4().hex, tasks=["default"])

    def put(self, numbers):
        self.stream.put_many([str(n) for n in numbers], {"x": [torch.full((n % 3 + 1,), n) for n in numbers]})

    def source(self, workers, context=None, **options):
        options = {"address": self.sq.address, "batch_size": 2, "timeout": 30, **options}
        dataset = StreamDataset(self.stream.name, ["x"], **options)
        return StreamLoader(dataset, num_workers=workers, multiprocessing_context=context) if workers else dataset

    def count(self, counter):
        return self.sq.stats()["streams"][self.stream.name]["tasks"]["default"][counter]


@pytest.fixture
def rig(shared_address):
    with streamq.sync.connect(shared_address) as sq:
        yield Rig(sq)


def numbers(item):
    return [int(row[0]) for row in item["x"]]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("layout", ["ragged", "padded"])
def test_a_batch_is_acknowledged_when_the_trainer_asks_for_the_next(rig, workers, layout):
    rig.put(range(11))
    rig.stream.finish()
    source, seen = rig.source(workers, layout=layout), []
    for item in source if workers else DataLoader(source, batch_size=None):
        if not seen:
            eventually_sync(lambda: rig.count("leased") > 2)
        assert rig.count("acked") == len(seen)
        seen += numbers(item)
    assert sorted(seen) == list(range(11))
    assert (rig.count("acked"), rig.count("consumers")) == (11, 0)


@pytest.mark.parametrize("workers", [0, 2])
def test_leaving_the_loop_gives_back_what_was_not_acknowledged(rig, workers):
    rig.put(range(12))
    rig.stream.finish()
    source = rig.source(workers)
    for item in source:
        used = numbers(item)
        source.ack()
        break
    with pytest.raises(ZeroDivisionError):
        for _ in source:
            raise ZeroDivisionError
    assert rig.count("acked") == 2
    assert sorted(used + [n for item in source for n in numbers(item)]) == list(range(12))


@pytest.mark.parametrize("workers", [0, 2])
def test_manual_acknowledgement_outlasts_the_loop(rig, workers):
    rig.put(range(6))
    rig.stream.finish()
    source = rig.source(workers, ack="manual")
    assert len(list(source)) == 3 and rig.count("acked") == 0
    source.ack(1)
    assert rig.count("acked") == 2
    source.ack()
    assert (rig.count("acked"), rig.count("consumers")) == (6, 0)


def test_an_idle_worker_holds_up_no_other_when_each_batch_waits_for_the_step_before(rig):
    rig.put([0, 1])
    seen = []
    for item in rig.source(2, "forkserver"):
        seen += numbers(item)
        rig.put([len(seen), len(seen) + 1]) if len(seen) < 10 else rig.stream.finish()
    assert seen == list(range(10))


@pytest.mark.parametrize("workers", [0, 1])
def test_errors_keep_their_type_and_leave_the_iterator_usable(rig, workers):
    items = iter(rig.source(workers, timeout=0.05))
    with pytest.raises(streamq.Timeout, match="nothing has been put"):
        next(items)
    rig.put([0, 1])
    rig.stream.fail("no more GPUs")
    seen = []
    with pytest.raises(streamq.ProducerFailed, match="no more GPUs"):
        while True:
            try:
                seen += numbers(next(items))
            except streamq.Timeout:
                continue
    assert seen == [0, 1] and rig.count("acked") == 2


def test_only_the_batch_that_the_trainer_saw_costs_an_attempt(rig):
    rig.put(range(12))
    rig.stream.finish()
    for item in rig.source(2, max_attempts=1):
        eventually_sync(lambda: rig.count("leased") >= 6)
        spent = numbers(item)
        break
    rest = [n for item in rig.source(0, on_lost="skip") for n in numbers(item)]
    assert sorted(spent + rest) == list(range(12))


def breaks_on_zero(batch):
    return [1 / n for n in numbers(batch)]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_batch_that_breaks_the_transform_costs_an_attempt(rig, workers):
    rig.put(range(6))
    rig.stream.finish()
    with pytest.raises(ZeroDivisionError):
        list(rig.source(workers, transform=breaks_on_zero, max_attempts=1))
    assert sorted(n for item in rig.source(0, on_lost="skip") for n in numbers(item)) == [2, 3, 4, 5]


def with_pid(batch):
    return os.getpid()


def test_a_dead_worker_is_an_error_and_its_batches_come_again(rig):
    rig.put(range(4))
    rig.stream.finish()
    with pytest.raises(RuntimeError, match="worker"):
        for pid in rig.source(1, transform=with_pid):
            os.kill(pid, signal.SIGKILL)
            eventually_sync(lambda: not rig.count("consumers"))
    assert sorted(n for item in rig.source(0) for n in numbers(item)) == [0, 1, 2, 3]


def test_loaders_that_would_acknowledge_early_are_refused(rig):
    dataset = rig.source(0)
    with pytest.raises(streamq.UsageError, match="StreamLoader"):
        next(iter(DataLoader(dataset, batch_size=None, num_workers=1)))
    with pytest.raises(streamq.UsageError, match="batch_size=None"):
        next(iter(DataLoader(dataset, batch_size=4)))
    with pytest.raises(streamq.UsageError, match="persistent_workers"):
        StreamLoader(dataset, persistent_workers=True)
    with pytest.raises(streamq.UsageError, match="slots"):
        rig.source(1, device="cuda:0")
    with pytest.raises(streamq.UsageError, match="batch_size"):
        next(iter(rig.source(1, batch_size=0)))


def one_ahead(source):
    items = iter(source)
    current = next(items)
    for following in items:
        yield current
        current = following
    yield current


def one_behind(source):
    held = None
    for item in source:
        if held is not None:
            yield held
        held = item
    yield held


def passed_on(source, quiet=True):
    """In the shape of tqdm's."""
    if quiet:
        for item in source:
            yield item
        return
    for item in source:
        yield item


def by_next(source):
    items = iter(source)
    while (item := next(items, None)) is not None:
        yield item


class Preloading:
    def __init__(self, source):
        self.items = iter(source)
        self.coming = next(self.items)

    def __iter__(self):
        return self

    def __next__(self):
        current, self.coming = self.coming, next(self.items, None)
        if current is None:
            raise StopIteration
        return current


def accelerated(source, **options):
    accelerate = pytest.importorskip("accelerate")
    accelerator = accelerate.Accelerator(cpu=True, dataloader_config=accelerate.DataLoaderConfiguration(**options))
    return accelerator.prepare(DataLoader(source, batch_size=None))


WRAPPERS = {
    "one ahead": one_ahead,
    "in one loop": one_behind,
    "none ahead": passed_on,
    "under a progress bar": lambda source: passed_on(one_ahead(passed_on(source))),
    "by next": lambda source: by_next(one_ahead(source)),
    "accelerate": accelerated,
    "accelerate, not dispatching": lambda source: accelerated(source, dispatch_batches=False),
}


def as_tensor(batch):
    return torch.tensor(numbers(batch))


def train(rig, loader, seen, crash_in):
    for step, item in enumerate(loader(), 1):
        assert rig.count("acked") == len(seen)
        if step == crash_in:
            raise ZeroDivisionError
        seen += item.tolist()


@pytest.mark.parametrize("crash_in", [1, 2, 9, None])
@pytest.mark.parametrize(("wrapper", "workers"), [*((name, 0) for name in WRAPPERS), ("one ahead", 1)])
def test_under_a_wrapper_exactly_the_batches_that_were_trained_are_acknowledged(rig, wrapper, workers, crash_in):
    rig.put(range(18))
    rig.stream.finish()
    source, seen = rig.source(workers, transform=as_tensor), []
    with pytest.raises(ZeroDivisionError) if crash_in else nullcontext():
        train(rig, lambda: WRAPPERS[wrapper](source), seen, crash_in)
    assert (rig.count("acked"), rig.count("consumers")) == (len(seen), 0)
    assert sorted(seen + [n for item in rig.source(0) for n in numbers(item)]) == list(range(18))


@pytest.mark.parametrize("crash_in", [1, 2])
@pytest.mark.parametrize("wrap", [Preloading, lambda source: one_ahead(one_ahead(source))], ids=["class", "two ahead"])
def test_other_wrappers_lose_no_batch_in_a_crash(rig, wrap, crash_in):
    rig.put(range(6))
    rig.stream.finish()
    seen = []
    with pytest.raises(ZeroDivisionError):
        train(rig, lambda: wrap(rig.source(0, transform=as_tensor)), seen, crash_in)
    seen += [n for item in wrap(rig.source(0)) for n in numbers(item)]
    assert sorted(seen) == list(range(6)) and rig.count("acked") == 6


def dispatched(pipe, address, name, rank, rendezvous, crash_in):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", OMP_NUM_THREADS="1")
    os.environ.update(GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1")
    torch.distributed.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=2)
    dataset, seen = StreamDataset(name, ["x"], address=address, batch_size=2, timeout=30, transform=as_tensor), []
    for step, item in enumerate(accelerated(dataset), 1):
        if step == crash_in:
            pipe.send(seen)
            pipe.recv()
        seen += item.tolist()
    return seen


@pytest.mark.parametrize("crash_in", [2, None])
def test_accelerate_takes_a_batch_for_each_process_and_none_is_lost(rig, spawn, tmp_path, crash_in):
    pytest.importorskip("accelerate")
    rig.put(range(14))
    rig.stream.finish()
    ranks = [spawn(dispatched, rig.sq.address, rig.stream.name, rank, tmp_path / "ranks", crash_in) for rank in (0, 1)]
    seen = [n for rank in ranks for n in rank.recv_sync(90)]
    for rank in ranks:
        rank.kill()
    assert len(seen) == (4 if crash_in else 14)
    assert sorted(seen + [n for item in rig.source(0) for n in numbers(item)]) == list(range(14))
