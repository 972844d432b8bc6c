"""Partial rollouts: a response is cut off by a weight update, and another worker finishes it with the new weights.

The "model" counts upwards, so a token that was lost or repeated would show. Each role has a client of its own, as it
would in a process of its own.
"""

import asyncio

import torch

import streamq

LENGTHS = {"p0-0": 8, "p0-1": 20}  # one group: two responses to a prompt
CHUNK_TOKENS = 4


async def generate(address: str, key: str, version: int, chunks_max: int) -> None:
    """Go on from wherever the response stands, until it is complete or this worker is interrupted."""
    async with streamq.connect(address) as sq:
        rollouts = await sq.stream("rollouts")
        so_far = await rollouts.get([key])  # with the fields that are still growing
        length = len(so_far["response"][0]) if "response" in so_far else 0
        for offset in range(length, LENGTHS[key], CHUNK_TOKENS)[:chunks_max]:
            chunk = torch.arange(offset, offset + CHUNK_TOKENS)
            last = offset + CHUNK_TOKENS == LENGTHS[key]
            await rollouts.append(key, {"response": chunk}, offset=offset, version=version, seal=last)


async def watch(address: str, key: str) -> None:
    """See a response as it is written, as a tool caller or a process reward model would."""
    async with streamq.connect(address) as sq:
        async for chunk in (await sq.stream("rollouts")).follow(key, "response"):
            print(f"{key} grew by {chunk.value.tolist()} at version {chunk.version}")


async def main() -> None:
    async with streamq.start(memory="16MiB") as sq:
        rollouts = await sq.stream("rollouts", keep=True)
        await rollouts.put_shared(LENGTHS, {"prompt": torch.tensor([101, 102])}, tags={"uid": "p0"})
        watching = asyncio.ensure_future(watch(sq.address, "p0-1"))

        await asyncio.gather(*(generate(sq.address, key, version=0, chunks_max=3) for key in LENGTHS))
        await rollouts.advance(1)
        await asyncio.gather(*(generate(sq.address, key, version=1, chunks_max=3) for key in LENGTHS))
        await rollouts.finish()
        await watching

        async for batch in rollouts.consume(["prompt", "response"], group_by="uid", group_size=2, max_staleness=1):
            for key, response, chunks in zip(batch.keys, batch["response"], batch.chunks("response"), strict=True):
                versions = [chunk.version for chunk in chunks for _ in range(chunk.length)]
                print(f"{key} has tokens {response.tolist()} of versions {versions}")


if __name__ == "__main__":
    asyncio.run(main())
