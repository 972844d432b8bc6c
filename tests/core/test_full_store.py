"""A full store that nobody uses warns its writers, and in the end fails their puts."""

import asyncio
import itertools

import pytest

import streamq
from streamq import CapacityError, UsageError
from streamq.engine.node.tiers.patience import Patience
from streamq.sizes import KiB
from tests.support import assert_same, eventually, fill, payload

TICKET = 1, 1


async def test_writers_are_warned_once_and_then_fail_with_the_remedy(start, caplog):
    stream = await (await start("1MiB", full_timeout=2)).stream("s", keep=True)
    kept = await fill(stream, 3, 256 * KiB)
    puts = [asyncio.ensure_future(stream.put(f"more{i}", {"x": payload("k", 256 * KiB)})) for i in range(8)]
    while not all(put.done() for put in puts):
        await stream.list_tags()  # polling for samples is not using them
        await asyncio.sleep(0.05)
    for put in puts:
        with pytest.raises(CapacityError, match=r"full_timeout=2 s: raise memory=, give a spill_dir="):
            put.result()
    (warning,) = caplog.records
    assert warning.levelname == "WARNING" and "keeps 3 samples" in warning.message and "will fail" in warning.message
    assert_same(list((await stream.get(kept))["x"]), [payload(key, 256 * KiB) for key in kept])
    await stream.delete(kept)
    await stream.put("again", {"x": payload("k", 256 * KiB)})


async def test_a_put_outwaits_the_timeout_while_samples_are_read(start):
    sq = await start("1MiB", full_timeout=3)
    stream = await sq.stream("s", keep=True)
    kept = await fill(stream, 3, 256 * KiB)
    put = asyncio.ensure_future(stream.put("more", {"x": payload("k", 256 * KiB)}))

    async def has_waited_long():
        await stream.get(kept[:1])
        return put.done() or (await sq.stats())["memory"]["room_wait_s"] > 5

    await eventually(has_waited_long)
    await stream.delete(kept)
    await put


def wait(patience, clock, seconds, waiting=(TICKET,), uses=0, held_bytes=100):
    for now in itertools.islice(clock, seconds):
        patience.tick(now, waiting, uses, held_bytes)


@pytest.mark.parametrize("sign", [{"uses": 1}, {"held_bytes": 99}, {}], ids=["read", "freed", "granted"])
def test_each_sign_of_life_restarts_the_clock(sign):
    patience, clock = Patience(60), itertools.count(1)
    wait(patience, clock, 59)
    if not sign:
        patience.granted(TICKET)
    wait(patience, clock, 59, **sign)
    assert not patience.hopeless()
    wait(patience, clock, 2, **sign)
    assert patience.hopeless() == [TICKET]


def test_time_with_no_write_waiting_and_a_pause_of_the_engine_do_not_count():
    patience = Patience(60)
    wait(patience, itertools.count(1), 1000, waiting=())
    wait(patience, itertools.count(2000, 1000), 3)
    assert patience.worrying() == {1} and not patience.hopeless()


def test_a_long_wait_behind_live_readers_is_told_every_few_minutes():
    patience, warned = Patience(60), []
    for now in range(700):
        patience.tick(now, [TICKET], now, 0)
        warned += [now for peer in patience.worrying() if patience.take_turn_to_warn(peer)]
    assert warned == [30, 330, 630] and not patience.hopeless()


@pytest.mark.parametrize("seconds", [0, -1, True, "soon", float("nan"), float("inf")])
async def test_a_bad_timeout_is_refused(seconds):
    with pytest.raises(UsageError, match="full_timeout="):
        await streamq.start(full_timeout=seconds).__aenter__()
