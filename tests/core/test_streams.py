from tests.support import drain, fill, until_equal, used_bytes


async def _produce(pipe, address):
    import streamq

    async with streamq.connect(address) as sq:
        return await fill(await sq.stream("s"), 10)


async def test_samples_cross_processes(sq, spawn):
    keys = await spawn(_produce, sq.address).recv()
    stream = await sq.stream("s")
    await stream.finish()
    assert await drain(stream) == keys
    await until_equal(lambda: used_bytes(sq), 0)


async def test_shared(stream):
    await fill(stream, 2)
    assert (await stream.get(["k1"])).keys == ["k1"]
