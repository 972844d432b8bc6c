"""Host copies, on one thread and on several."""

import random
import threading

import numpy as np
import pytest
import torch

from streamq.errors import SchemaError
from streamq.paths.driver import Source
from streamq.paths.shm import gather
from streamq.sizes import MiB
from streamq.units import copying
from streamq.units.copying import address_at, joins, plain_address, run_all
from streamq.units.helpers import Helpers
from streamq.units.pack import Draft
from streamq.units.values import ValueCodec


@pytest.fixture(autouse=True)
def four_threads(monkeypatch):
    monkeypatch.setattr(copying, "_BYTES_PER_THREAD_MIN", MiB)
    before = torch.get_num_threads()
    torch.set_num_threads(4)
    yield
    assert torch.get_num_threads() == 4
    torch.set_num_threads(before)


def joined(*columns):
    outs = [torch.zeros(sum(map(torch.numel, parts)), dtype=parts[0].dtype) for parts in columns]
    jobs = [job for parts, out in zip(columns, outs, strict=True) for job in joins(parts, out, MiB)]
    run_all(jobs, sum(out.nbytes for out in outs))
    return outs


@pytest.mark.parametrize("seed", range(8))
def test_parts_of_any_length_end_up_in_order(seed):
    rng = random.Random(seed)
    lengths = [0, 1, 1000, MiB // 4 - 1, MiB // 4, MiB // 4 + 1, 900_000]
    wholes, columns = [], []
    for _ in range(rng.randint(1, 4)):
        sizes = rng.choices(lengths, k=rng.randint(1, 12))
        wholes.append(torch.arange(sum(sizes), dtype=torch.int32))
        columns.append(wholes[-1].split(sizes))
    assert all(map(torch.equal, joined(*columns), wholes))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_large_unusual_tensors_are_exact(mode):
    weights = torch.rand(2 * MiB, requires_grad=True)
    with mode():
        parts = [weights, weights[::2], torch.ones(1).expand(MiB), torch.rand(MiB, dtype=torch.complex64).conj()]
        outs = joined(*[[part] for part in parts])
    assert all(map(torch.equal, outs, parts)) and not any(out.requires_grad for out in outs)


def test_a_failure_in_any_thread_names_its_field():
    rows = {name: [torch.ones(100_000) for _ in range(8)] for name in "abc"}
    draft = Draft(8, rows.items(), ValueCodec(False))
    draft.regions[1] = draft.regions[1]._replace(tensors=[row.to_sparse() for row in rows["b"]])
    for _ in range(5):
        with pytest.raises(SchemaError, match="field 'b'"):
            draft.write(memoryview(bytearray(draft.nbytes)))


def test_the_caller_does_it_all_if_no_thread_can_start(monkeypatch):
    def refuse(*_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(copying, "_helpers", Helpers(3))
    monkeypatch.setattr(threading.Thread, "start", refuse)
    whole = torch.rand(4 * MiB)
    assert torch.equal(*joined([whole]), whole)


def test_an_interrupted_caller_waits_for_its_helpers(monkeypatch):
    caller, cat = threading.get_ident(), torch.cat
    helping, interrupted, at_work = threading.Event(), threading.Event(), []

    def slow_cat(parts, out):
        if threading.get_ident() == caller:
            helping.wait()
            interrupted.set()
            raise KeyboardInterrupt
        at_work.append(None)
        helping.set()
        interrupted.wait()
        threading.Event().wait(0.05)
        cat(parts, out=out)
        at_work.pop()

    monkeypatch.setattr(copying.torch, "cat", slow_cat)
    with pytest.raises(KeyboardInterrupt):
        joined([torch.from_numpy(np.ones(16 * MiB, np.uint8))])
    assert not at_work


@pytest.mark.parametrize(
    "tensor",
    [
        torch.ones(4, 2).T,
        torch.ones(1).expand(8),
        torch.tensor([1j]).conj(),
        torch.tensor([1j]).conj().imag,
        torch.ones(8).to_mkldnn() if torch.backends.mkldnn.is_available() else torch.ones(16)[::2],
        torch._efficientzerotensor(8),
    ],
    ids=range(6),
)
def test_only_a_tensor_whose_bytes_are_its_values_is_copied_directly(tensor):
    assert not plain_address(tensor, tensor.numel() * tensor.element_size())
    plain = torch.ones(9)[1:]
    assert (plain_address(plain, 32), plain_address(plain, 36)) == (plain.data_ptr(), 0)


@pytest.mark.parametrize("seed", range(8))
def test_gathered_ranges_land_exactly_and_leave_the_gaps_alone(seed):
    rng = random.Random(seed)
    source = np.random.default_rng(seed).integers(1, 256, 6 * MiB, dtype=np.uint8)
    copies, at = [], 0
    for nbytes in rng.choices([1, 40_000, 600_001, MiB - 1, 2 * MiB, 5 * MiB + 3], k=rng.randint(1, 10)):
        copies.append((Source("dram", source.data), rng.randint(0, len(source) - nbytes), at, nbytes))
        at += nbytes + rng.choice([0, 0, 64])
    target, expected = np.zeros((2, at + 64), np.uint8)
    for _, offset, at, nbytes in copies:
        expected[at : at + nbytes] = source[offset : offset + nbytes]
    gather(copies, target.data)
    assert np.array_equal(target, expected)


@pytest.mark.parametrize("way", ["kernel", "refused", "cut short", "read-only"])
def test_middling_ranges_land_exactly_whatever_the_kernel_allows(monkeypatch, way):
    rng, real, calls = random.Random(0), copying._write_ranges, []

    def write_ranges(pid, sources, count, *target):
        calls.append(count)
        return -1 if way == "refused" else real(pid, sources, count - (way == "cut short"), *target)

    monkeypatch.setattr(copying, "_write_ranges", write_ranges)
    blocks = np.random.default_rng(0).integers(1, 256, (3, 90_000), dtype=np.uint8)
    sources = [Source("dram", block.data.toreadonly() if way == "read-only" else block.data) for block in blocks]
    copies, (target, expected) = [], np.zeros((2, 200 * 40_000), np.uint8)
    for at in range(0, len(target), 40_000):
        index, offset, nbytes = rng.randrange(3), rng.randint(0, 50_000), rng.choices([1, 40_000], [1, 40])[0]
        copies.append((sources[index], offset, at, nbytes))
        expected[at : at + nbytes] = blocks[index, offset : offset + nbytes]
    gather(copies, target.data)
    assert np.array_equal(target, expected)
    assert (sum(calls) > 100, len(calls) < 20) == (way != "read-only", True)


@pytest.mark.parametrize(("offset", "nbytes"), [(-1, 4), (5, 4), (0, 9)])
def test_a_range_outside_its_block_has_no_address(offset, nbytes):
    with pytest.raises(ValueError, match="not within"):
        address_at(memoryview(bytearray(8)), offset, nbytes)
