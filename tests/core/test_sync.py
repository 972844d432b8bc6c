"""The blocking API."""

import inspect
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import streamq
from streamq import sync
from tests.support import assert_same, check_accounts, eventually_sync, payload


@pytest.fixture
def sq(no_leaks):
    with sync.start(memory="1MiB") as sq:
        yield sq
        check_accounts(sq.stats())


@pytest.mark.parametrize("name", ["Client", "Stream", "Batch"])
def test_it_has_every_method_of_the_asynchronous_api(name):
    def methods(module):
        return {method for method, _ in inspect.getmembers(getattr(module, name)) if not method.startswith("_")}

    assert methods(sync) == {method.replace("aclose", "close") for method in methods(streamq)}


def test_many_threads_share_one_client(sq):
    stream = sq.stream("s")

    def write(thread):
        keys = [f"{thread}-{i}" for i in range(60)]
        for key in keys:
            (stream.put if thread % 2 else stream.submit)(key, {"x": payload(key, 4096)})
        stream.flush()
        return keys

    def read(options):
        keys = []
        for batch in stream.consume(["x"], batch_size=5, **options):
            assert_same(list(batch["x"]), [payload(key, 4096) for key in batch.keys])
            keys += batch.keys
        return keys

    buffers = sq.register_buffers([torch.empty(8192) for _ in range(2)])
    with ThreadPoolExecutor(12) as pool:
        try:
            reads = pool.map(read, [{}, {"into": buffers}, {"prefetch": 3}, {"prefetch": 0}])
            written = [key for keys in pool.map(write, range(8)) for key in keys]
        finally:
            stream.finish()
        assert sorted(key for keys in reads for key in keys) == sorted(written)


def test_reservations_retries_and_errors(sq):
    stream = sq.stream("s")
    with pytest.raises(KeyboardInterrupt), stream.reserve("interrupted", {"x": ((2,), torch.int64)}):
        raise KeyboardInterrupt
    with stream.reserve("k", {"x": ((2,), torch.int64)}) as out:
        out["x"].fill_(3)
    with stream.consume(["x"], batch_size=1, timeout=0.05) as batches:
        next(batches).retry()
        batch = next(batches)
        assert (batch.keys, batch["x"].values.tolist()) == (["k"], [3, 3])
        batch.ack()
        with pytest.raises(streamq.Timeout):
            next(batches)
        stream.fail("broken")
        with pytest.raises(streamq.ProducerFailed, match="broken"):
            next(batches)


def test_closing_the_client_ends_other_threads_calls(sq):
    with ThreadPoolExecutor(1) as pool:
        with sync.connect(sq.address) as other:
            stream = other.stream("s")
            stream.put("a", {"x": payload("a", 600_000)})
            blocked = pool.submit(stream.put, "b", {"x": payload("b", 600_000)})
            eventually_sync(lambda: sq.stats()["memory"]["waiting_writes"])
        assert isinstance(blocked.exception(), streamq.EngineUnavailable)
    with pytest.raises(streamq.EngineUnavailable, match="closed"):
        stream.get(["a"])
