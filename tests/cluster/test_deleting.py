"""Deleting a stream that is spread over several nodes."""

import pytest
import torch

import streamq


async def test_every_node_frees_it_and_its_clients_everywhere_are_told(shared):
    handles = await shared.streams(*shared.hosts, name="doomed", replicas=2)
    for index, stream in enumerate(handles):
        await stream.put(str(index), {"x": torch.ones(100_000)})
    admin = await shared.connect(shared.hosts[2])
    near, far = (handles[index].consume(["x"], batch_size=1, prefetch=0) for index in (1, 3))
    async with near, far:
        await anext(near), await anext(far)
        assert await admin.delete_stream("doomed")
        await admin.stream("doomed")
        for batches in near, far:
            with pytest.raises(streamq.StreamClosed, match="was deleted"):
                await anext(batches)
    for stream in handles:
        with pytest.raises(streamq.StreamClosed, match="was deleted"):
            await stream.put("late", {"x": torch.ones(100_000)})
    await shared.until_empty()
