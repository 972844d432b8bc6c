"""Batches that are filled by tokens."""

import pytest
import torch

import streamq
from tests.batches.helpers import GROUPS, consume, drain, members, put, ranks, rest, take, together, tokens

BUDGET = {"max_tokens": 10, "length_field": "x"}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "ab c d ef ghi"),
        ({"batch_size": 2}, "ab c d ef gh i"),
        ({"drop_last": True}, "ab c d ef"),
    ],
)
async def test_batches_fill_in_order_and_one_over_the_budget_goes_alone(stream, options, expected):
    await put(stream, list("abcdefghi"), [4, 6, 3, 25, 5, 4, 2, 0, 1])
    await stream.finish()
    assert await drain(stream, **BUDGET, **options) == list(map(list, expected.split()))


async def test_a_batch_waits_for_its_budget_and_counts_sealed_chunks(stream):
    async with consume(stream, timeout=0.1, **BUDGET) as batches:
        await put(stream, "a", [4])
        for chunk in tokens("b", 6).split(2):
            await stream.append("b", {"x": chunk})
        with pytest.raises(streamq.Timeout, match=r"1 samples with 4 of max_tokens=10 are ready, 1 have 'x' unsealed"):
            await anext(batches)
        await stream.seal("b")
        assert await take(batches) == ["a", "b"]


async def test_length_is_the_first_dimension_of_a_field_that_need_not_be_read(stream):
    for key, rows in zip("abc", [5, 5, 5], strict=True):
        await stream.put(key, {"x": tokens(key), "image": torch.zeros(rows, 7)})
    await stream.finish()
    assert await drain(stream, max_tokens=10, length_field="image") == [["a", "b"], ["c"]]


async def test_a_budget_keeps_groups_whole(stream):
    await put(stream, members("abcd"), [2, 2, 3, 3, 9, 9, 1, 1])
    await stream.finish()
    assert await drain(stream, **BUDGET, **GROUPS) == [members("ab"), members("c"), members("d")]


async def test_each_rank_gets_its_part_of_the_budget(stream):
    lengths = {f"k{i}": 1 + i * 7 % 9 for i in range(60)} | {"long": 50, "last": 1}
    await put(stream, list(lengths), list(lengths.values()))
    await stream.finish()
    async with ranks(stream, max_tokens=40, length_field="x") as consumers:
        first, second = await together(rest, consumers)
    assert len(first) == len(second) and sorted(key for share in first + second for key in share) == sorted(lengths)
    assert all(share == ["long"] or sum(map(lengths.get, share)) <= 20 for share in first + second)


async def test_a_length_field_with_no_length_raises_and_keeps_the_samples(stream):
    async with consume(stream, max_tokens=10, length_field="n") as batches:
        await stream.put("a", {"x": tokens("a"), "n": 3})
        with pytest.raises(streamq.UsageError, match=r"length_field='n' holds Python values"):
            await anext(batches)
    await stream.finish()
    assert await drain(stream, **BUDGET) == [["a"]]
