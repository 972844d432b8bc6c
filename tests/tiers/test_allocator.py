"""The allocator, against a model that keeps every byte in a set."""

import errno
from collections import Counter

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from streamq.sizes import KiB, MiB
from streamq.tiers.allocator import Allocator

PAGE, BUDGET, SPAN = 16, 512, 4096


class Pages:
    def __init__(self, page):
        self.page, self.backed, self.full, self.calls = page, set(), False, 0

    def numbers(self, start, nbytes):
        assert nbytes > 0 and start % self.page == nbytes % self.page == 0
        self.calls += 1
        return set(range(start // self.page, (start + nbytes) // self.page))

    def back(self, start, nbytes):
        if self.full:
            raise OSError(errno.ENOSPC, "full")
        numbers = self.numbers(start, nbytes)
        assert not self.backed & numbers
        self.backed |= numbers

    def release(self, start, nbytes):
        numbers = self.numbers(start, nbytes)
        assert self.backed >= numbers
        self.backed -= numbers


class Machine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.pages = Pages(PAGE)
        self.allocator = Allocator(self.pages, BUDGET, SPAN, PAGE)
        self.blocks, self.used = [], set()

    def touched(self):
        return {at // PAGE for at in self.used}

    @rule(
        nbytes=st.integers(1, 40) | st.integers(1, BUDGET + 1),
        align=st.sampled_from([1, PAGE]),
        host_is_full=st.sampled_from([False] * 5 + [True]),
    )
    def allocate(self, nbytes, align, host_is_full):
        self.pages.full = host_is_full
        try:
            start = self.allocator.allocate(nbytes, align)
        except OSError:
            assert host_is_full
            return
        if start is None:
            assert nbytes > BUDGET - PAGE * len(self.touched()), "there were whole pages to spare"
            return
        block = range(start, start + nbytes)
        assert start >= 0 and start % align == 0 and block.stop <= SPAN and self.used.isdisjoint(block)
        self.blocks.append(block)
        self.used.update(block)

    @precondition(lambda self: self.blocks)
    @rule(which=st.integers(0, 99), kept=st.just(0) | st.integers(0, 99))
    def free(self, which, kept):
        """A whole block, or its tail, as when the rest of a slab comes back."""
        block = self.blocks.pop(which % len(self.blocks))
        head, tail = block[: kept % len(block)], block[kept % len(block) :]
        self.allocator.free(tail.start, len(tail))
        self.used.difference_update(tail)
        self.blocks += [head] if head else []

    @invariant()
    def the_books_agree(self):
        assert self.allocator.used_bytes == len(self.used)
        assert self.allocator.resident_bytes == PAGE * len(self.pages.backed) <= BUDGET
        assert self.touched() <= self.pages.backed

    def teardown(self):
        """Whatever the history, the whole budget comes back in one piece."""
        self.pages.full = False
        for block in self.blocks:
            self.allocator.free(block.start, len(block))
        assert self.allocator.allocate(BUDGET) is not None


TestAllocator = Machine.TestCase
TestAllocator.settings = settings(max_examples=60, stateful_step_count=50)


@pytest.fixture
def pages():
    return Pages(4 * KiB)


def test_pages_are_taken_as_needed_and_then_recycled(pages):
    allocator = Allocator(pages, 64 * MiB, 512 * MiB, pages.page)
    assert not pages.backed
    for _ in range(100):
        allocator.free(allocator.allocate(MiB), MiB)
    assert pages.calls == 1 and allocator.resident_bytes <= 2 * MiB


def test_survivors_do_not_block_a_large_request(pages):
    allocator = Allocator(pages, 16 * MiB, 128 * MiB, pages.page)
    for start in [allocator.allocate(MiB) for _ in range(16)]:
        allocator.free(start + 64, MiB - 64)
    assert allocator.allocate(15 * MiB) is not None
    assert allocator.resident_bytes <= 16 * MiB


def test_the_hole_of_a_large_unit_takes_it_back_from_disk(pages):
    allocator, nbytes = Allocator(pages, 16 * MiB, 128 * MiB, pages.page), MiB + 192
    starts = list(iter(lambda: allocator.allocate(nbytes), None))
    calls = pages.calls
    for start in starts:
        allocator.free(start, nbytes)
        assert allocator.allocate(MiB + 4 * KiB, 4 * KiB) == start
    assert len(starts) == 15 and pages.calls == calls


def test_room_is_made_without_splitting_huge_pages_where_it_can_be(pages):
    allocator, nbytes = Allocator(pages, 64 * MiB, 512 * MiB, pages.page, 16 * MiB), 7 * MiB + 192
    for start in [allocator.allocate(nbytes) for _ in range(9)][::2]:
        allocator.free(start, nbytes)
    before = set(pages.backed)
    assert allocator.allocate(9 * MiB) is not None and pages.backed != before
    assert set(Counter(number // 512 for number in pages.backed).values()) == {512}
