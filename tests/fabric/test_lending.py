"""The arena's registration, against a NIC that does to pages what a real one does."""

import os
import random
from itertools import pairwise
from types import SimpleNamespace

import pytest

from streamq.engine.node import fabric
from streamq.engine.node.fabric import Lender, Loan
from streamq.engine.node.tiers.copies import Copy
from streamq.engine.pins import Pins
from streamq.net.fabric import ENTRIES_PER_CALL, calls
from streamq.paths.fabric import Piece, coalesce, locate
from streamq.tiers.dram import Arena
from streamq.tiers.pages import address_of
from tests.fabric.helpers import KiB, MiB


class Nic:
    """Registering faults pages in, and holds on to them: it is blind to any that take their place."""

    peer = "nic"

    def __init__(self, arena):
        self.arena, self.base, self.willing = arena, address_of(arena.memory), True
        self.ranges, self.blind = {}, set()

    def register(self, address, nbytes):
        start, end = address - self.base, address - self.base + nbytes
        assert not any(first < end and start < last for first, last in self.ranges.items())
        if self.willing:
            bytes(self.arena.memory[start : end : 4 * KiB])
            self.ranges[start] = end
        return self.willing

    def unregister(self, address):
        del self.ranges[address - self.base]
        self.blind.discard(address - self.base)

    def lose(self, start, nbytes):
        self.blind |= {first for first, last in self.ranges.items() if first < start + nbytes and start < last}


@pytest.fixture
def lender(monkeypatch):
    monkeypatch.setattr(fabric, "_REGION_BYTES_MAX", 2 * MiB)
    arena = Arena(9 * MiB + 12 * KiB)
    nic, release = Nic(arena), arena.release
    arena.release = lambda *extent: (release(*extent), nic.lose(*extent))
    yield Lender(nic, arena, SimpleNamespace(pin_tails=lambda copies: Pins(None).take(())))
    os.close(arena.fd)


def pieces_of(loan, unit):
    opened = SimpleNamespace(lent=loan.terms, heads=[unit])
    return locate(SimpleNamespace(grant=SimpleNamespace(opened=opened), excerpt=0), 0, 0, unit.nbytes)


@pytest.mark.parametrize("seed", range(3))
def test_registering_faults_no_page_in_and_lends_none_that_was_replaced(lender, seed):
    rng, arena, nic = random.Random(seed), lender.arena, lender.transport
    units, loans, seen = [], {}, set()
    for _ in range(400):
        nbytes = rng.choice([4 * KiB, 300 * KiB, 3 * MiB]) + 64 * rng.randrange(2000)
        if (offset := arena.allocate(nbytes, 64)) is not None:
            units.append(Copy(1, 1, nbytes, offset))
        if (unit := rng.choice(units)) in loans:
            loans.pop(unit).end()
        elif rng.random() < 0.5 and len(units) > 1:
            units.remove(unit)
            arena.space.free(unit.offset, unit.nbytes)
        else:
            loan = Loan(lender, [unit])
            pieces = pieces_of(loan, unit)
            seen.add(min(len(pieces), 2))
            assert sum(piece.nbytes for piece in pieces) == (0 if loan.terms.refusal else unit.nbytes)
            for _, region, address, _, length in pieces:
                assert region not in nic.blind and region <= address - nic.base <= nic.ranges[region] - length
            loans[unit] = loan
            if rng.random() < 0.7:
                loans.pop(unit).end()
        assert os.fstat(arena.fd).st_blocks * 512 <= arena.space.resident_bytes
        assert nic.blind <= {start for loan in loans.values() for start, _ in loan.terms.regions}
    assert seen >= {1, 2} and arena.epoch_of(0, 1) != 1  # units crossed regions, and pages were replaced
    for loan in loans.values():
        loan.end()
    assert not nic.blind and sum(end - start for start, end in nic.ranges.items()) <= arena.space.resident_bytes


def test_an_arena_that_cannot_be_registered_lends_nothing_and_says_so(lender):
    unit = Copy(1, 1, MiB, lender.arena.allocate(MiB))
    lender.transport.willing = False
    loan = Loan(lender, [unit])
    assert not pieces_of(loan, unit) and loan.terms.refusal == "cannot register its arena"
    lender.transport.willing = True
    assert pieces_of(Loan(lender, [unit]), unit)


@pytest.mark.parametrize(
    ("second", "padded", "entries"),
    [
        (Piece("a", 0, 1100, 100, 50), False, {"a": [(7000, 1000, 150)]}),
        (Piece("a", 0, 1128, 128, 50), True, {"a": [(7000, 1000, 178)]}),
        (Piece("a", 0, 1128, 128, 50), False, {"a": [(7000, 1000, 100), (7128, 1128, 50)]}),
        (Piece("a", 0, 1164, 164, 50), True, {"a": [(7000, 1000, 100), (7164, 1164, 50)]}),
        (Piece("a", 0, 1101, 100, 50), True, {"a": [(7000, 1000, 100), (7100, 1101, 50)]}),
        (Piece("a", 1, 1100, 100, 50), True, {"a": [(7000, 1000, 100), (7100, 1100, 50)]}),
        (Piece("b", 0, 1100, 100, 50), True, {"a": [(7000, 1000, 100)], "b": [(7100, 1100, 50)]}),
    ],
)
def test_ranges_merge_only_if_they_lie_alike_at_both_ends_in_one_region(second, padded, entries):
    assert coalesce([Piece("a", 0, 1000, 0, 100), second], 7000, padded) == entries


def test_calls_are_bounded_in_entries_and_bytes_and_leave_nothing_out():
    entries = [(at, at + 5, 1) for at in range(1000)] + [(1000, 1005, 300 * MiB + 1)]
    made = list(calls(entries))
    assert all(len(call) <= ENTRIES_PER_CALL and sum(entry[2] for entry in call) <= 68 * MiB for call in made)
    flat = [entry for call in made for entry in call]
    assert all(one[0] + one[2] == two[0] == two[1] - 5 for one, two in pairwise(flat))
    assert sum(entry[2] for entry in flat) == 1001 + 300 * MiB
