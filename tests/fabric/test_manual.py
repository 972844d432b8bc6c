"""The manual's fragment, in Mooncake's TCP mode."""

import asyncio

from tests.cluster.rig import TOKEN, checked
from tests.fabric.helpers import MiB, put, route, slot
from tests.support.manual import block


async def test_a_get_by_the_fabric(shared, monkeypatch):
    monkeypatch.setenv("STREAMQ_TOKEN", TOKEN)
    [writer] = await shared.streams(shared.hosts[0], name="rollouts")
    keys = await put(writer, 2, MiB, "")
    fragment = block("cluster.md", "print(batch.paths)").given({"tcp://head:7700": shared.address, '"rdma"': '"tcp"'})
    there = (await shared.connect(shared.hosts[3]))._loop
    running = asyncio.run_coroutine_threadsafe(fragment.run(keys=keys, slot=slot(3 * MiB)), there)
    names = await asyncio.wrap_future(running)
    assert checked(names["batch"]) == keys and route(names["batch"])[0] == "fabric"
    await writer.delete(keys)
