"""A loop polls for its peer only while that pays."""

import asyncio

from streamq.protocol import polling


async def test_polling_ends_with_the_answer_and_is_seldom_tried_where_answers_are_late(monkeypatch):
    now, looks = [1.0], []
    monkeypatch.setattr(polling, "perf_counter", lambda: looks.append(None) or now[0])
    poller = polling.Poller()

    async def is_polling():
        await asyncio.sleep(0)
        looks.clear()
        for _ in range(3):
            await asyncio.sleep(0)
        return bool(looks)

    async def call(takes_s):
        poller.expect()
        polled = await is_polling()
        now[0] += takes_s
        await asyncio.sleep(0)
        poller.heard()
        assert not await is_polling()
        return polled

    assert all([await call(0.0001) for _ in range(20)])
    assert 0.0019 < poller.idle_s < 0.0021
    assert 4 < sum([await call(0.1) for _ in range(200)]) < 10
    assert all([await call(0.0001) for _ in range(100)][70:])
