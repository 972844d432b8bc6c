"""Small chunks are merged into few rows, and no reader can tell."""

import asyncio

import numpy as np
import pytest
import torch

import streamq
from streamq.client.write.streaks import ROWS_MAX
from streamq.protocol import messages as p
from tests.support import assert_same

FORMS = {
    "tensor": torch.tensor,
    "matrix": lambda items: torch.tensor(items, dtype=torch.bfloat16)[:, None].repeat(1, 2),
    "array": np.array,
    "list": list,
    "text": lambda items: "".join(chr(0x4E00 + item) for item in items),
}
CUTS = [(offset, 1, offset // 25) for offset in range(60)] + [(offset, 2, None) for offset in range(60, 100, 2)]


async def stored_rows(stream, key, field="x"):
    plan = await stream._channel.call(p.Get(0, stream.name, [key], [field]))
    stream._channel.link.send(p.Release(plan.id))
    return len(plan.pieces)


def fields(offset, length):
    return {name: form(list(range(offset, offset + length))) for name, form in FORMS.items()}


async def grow(stream, first, last, base=0, **options):
    for offset in range(first, last):
        await stream.append("a", {"x": torch.tensor([base + offset])}, **options)


async def test_merged_chunks_keep_their_values_places_and_versions_through_a_restore(sq, tmp_path):
    stream = await sq.stream("s")

    async def follow(name, offset=0):
        return [chunk async for chunk in stream.follow("a", name, offset=offset, timeout=30)]

    eager = asyncio.ensure_future(follow("tensor"))
    for offset, length, version in CUTS:
        await stream.append("a", fields(offset, length), version=version)
    assert await stored_rows(stream, "a", "tensor") <= ROWS_MAX
    await stream.append("a", fields(7, 1), offset=7)
    with pytest.raises(streamq.SchemaError, match="neither goes on"):
        await stream.append("a", fields(7, 2), offset=7)
    await stream.seal("a")
    assert [(offset, len(value), version) for value, offset, version in await eager] == CUTS
    await sq.checkpoint(tmp_path)
    await sq.restore(tmp_path)
    batch = await stream.get(["a"])
    for name, whole in fields(0, 100).items():
        assert_same(batch[name][0], whole)
        assert batch.chunks(name) == [CUTS]
        for chunk, (offset, length, version) in zip(await follow(name, 61), [(61, 1, None), *CUTS[61:]], strict=True):
            assert chunk[1:] == (offset, version)
            assert_same(chunk.value, fields(offset, length)[name])


async def test_a_sealed_episode_is_one_row_and_its_last_chunk(stream):
    await asyncio.gather(*(stream.append("a", {"x": torch.tensor([offset])}) for offset in range(99)))
    await stream.append("a", {"x": torch.tensor([99])}, seal=True)
    assert await stored_rows(stream, "a") == 2
    assert (await stream.get(["a"]))["x"][0].tolist() == list(range(100))


@pytest.mark.parametrize("between", ["restart", "resume", "delete", "refusal"])
async def test_a_merge_never_brings_back_what_its_writer_remembers(shared_address, stream, between):
    await grow(stream, 0, 10)
    async with streamq.connect(shared_address) as other:
        theirs, expected = await other.stream(stream.name), list(range(10))
        if between == "restart":
            await grow(theirs, 0, 1, 500, restart=True)
            await grow(theirs, 1, 10, 500)
            expected = list(range(500, 510))
        elif between == "resume":
            await grow(theirs, 10, 11, 500, offset=10)
            expected.append(510)
        elif between == "delete":
            await theirs.delete(["a"])
            await grow(theirs, 0, 10, 500)
            expected = list(range(500, 510))
        else:
            with pytest.raises(streamq.SchemaError):
                await grow(stream, 0, 1, 900, offset=77)
    await stream.get(["a"])
    await grow(stream, 20, 80)
    assert (await stream.get(["a"]))["x"][0].tolist() == [*expected, *range(20, 80)]
    assert await stored_rows(stream, "a") < 50
