"""Listing keys and tags, and following their changes."""

import asyncio
import random

import pytest

import streamq
from tests.batches.helpers import consume, put, take


async def test_a_cursor_gives_only_what_changed(stream):
    await put(stream, "a b c")
    listing = await stream.list_tags()
    assert listing.whole and listing.tags == {key: {"g": key} for key in "abc"}
    await stream.put("c", {"y": 1})
    with pytest.raises(streamq.Timeout, match="no key or tag changed"):
        await stream.wait_tags(listing.cursor, timeout=0)
    waiting = asyncio.ensure_future(stream.wait_tags(listing.cursor, timeout=30))
    await stream.put("b", {}, tags={"done": True})
    changes = await waiting
    assert (changes.tags, changes.removed, changes.whole) == ({"b": {"g": "b", "done": True}}, [], False)
    await stream.delete(["c"])
    await stream.put("c", {"y": 2})
    async with consume(stream) as batches:
        assert await take(batches) == ["a"]
    assert (await stream.list_tags(changes.cursor))[:2] == ({"c": {}}, ["c", "a"])
    assert (await stream.list_tags("from another engine")).whole


async def test_a_mirror_sees_whole_writes_and_ends_equal(stream):
    async def mirror():
        copy, cursor = {}, None
        while "end" not in copy:
            tags, removed, cursor, whole = await stream.wait_tags(cursor, timeout=30)
            copy = {key: value for key, value in copy.items() if not whole and key not in removed} | tags
            assert all(copy[key] == copy[key.swapcase()] for key in copy if key != "end")
        return copy

    mirroring, seeded = asyncio.ensure_future(mirror()), random.Random(0)
    for number in range(150):
        pair = [name := seeded.choice("abcdef"), name.upper()]
        await (stream.delete(pair) if seeded.random() < 0.3 else stream.put_many(pair, {}, tags={"n": number}))
    await stream.put("end", {})
    assert await mirroring == (await stream.list_tags()).tags


async def test_no_wait_outlasts_a_failed_stream(stream):
    await put(stream, "a")
    waits = stream.wait_tags((await stream.list_tags()).cursor, timeout=15), stream.wait_drops(0, timeout=15)
    *errors, _ = await asyncio.gather(*waits, stream.fail("oom"), return_exceptions=True)
    assert all(isinstance(error, streamq.StreamClosed) and "has failed (oom)" in str(error) for error in errors)


async def test_a_finished_streams_tags_are_followed_until_it_is_empty(stream):
    await put(stream, "a")
    await stream.finish()
    changes, _ = await asyncio.gather(stream.wait_tags((await stream.list_tags()).cursor), stream.delete(["a"]))
    assert changes.removed == ["a"]
    with pytest.raises(streamq.StreamClosed, match="is finished"):
        await stream.wait_tags(changes.cursor, timeout=15)
