"""Ways to look at an engine's files, to damage them, and to give it a disk that can really fill."""

import asyncio
import contextlib
import random
import subprocess
from pathlib import Path

import pytest
import torch

import streamq
from tests import support

KiB, MiB = 1 << 10, 1 << 20


def segments(directory):
    return sorted(Path(directory).rglob("*.seg"))


def files_in(directory):
    return {str(path.relative_to(directory)): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def bytes_in(directory):
    total = 0
    for path in segments(directory):
        with contextlib.suppress(FileNotFoundError):
            total += path.stat().st_size
    return total


async def spill_stats(sq, counter):
    return (await sq.stats())["spill"][counter]


async def settled(sq):
    """Wait until spilling has brought DRAM below the high watermark and stopped. Returns the spill counters."""
    last = None
    while True:
        stats = await sq.stats()
        if stats["spill"] == last and 4 * stats["memory"]["used_bytes"] <= 3 * stats["memory"]["budget_bytes"]:
            return last
        last = stats["spill"]
        await asyncio.sleep(0.1)


async def put_rows(stream, keys, nbytes):
    await stream.put_many(keys, {"x": [support.payload(key, nbytes) for key in keys]})


async def check_rows(stream, keys):
    for key, row in zip(keys, (await stream.get(keys, ["x"]))["x"], strict=True):
        assert len(row) and row.equal(support.payload(key, row.nbytes)), key


async def put_scattered(stream, nbytes):
    """Groups of 4, whose members are put in any order, 12 to a unit. Returns the keys, and their tensors' bytes."""
    rng, total = random.Random(0), 0
    keys = [f"{group}-{member}" for group in range(nbytes // (128 * KiB)) for member in range(4)]
    rng.shuffle(keys)
    for first in range(0, len(keys), 12):
        some = keys[first : first + 12]
        rows = [support.payload(key, 8 * rng.randrange(KiB, 3 * KiB)) for key in some]
        columns = {"x": rows, "y": [-row for row in rows], "reward": torch.ones(len(some)), "key": some}
        await stream.put_many(some, columns, tags=[{"g": key[:-2]} for key in some])
        total += 2 * sum(row.nbytes for row in rows)
    await stream.finish()
    return keys, total


async def consume_groups(stream, **options):
    """Of `put_scattered`, with every value checked. Returns the keys."""
    keys, options = [], {"group_by": "g", "group_size": 4, "batch_size": 16, "timeout": 30, **options}
    async with stream.consume(["x", "y", "reward", "key"], **options) as batches:
        async for batch in batches:
            assert batch["key"] == batch.keys and batch["reward"].eq(1).all()
            for key, x, y in zip(batch.keys, batch["x"], batch["y"], strict=True):
                assert x.equal(support.payload(key, x.nbytes)) and y.equal(-x)
            keys += batch.keys
    return keys


def damage_row(directory, row):
    """Flip a byte of it, if a segment has it."""
    for path in segments(directory):
        with contextlib.suppress(FileNotFoundError):  # it has just been emptied
            if (at := path.read_bytes().find(row.numpy().tobytes())) >= 0:
                flip_byte(path, at + row.nbytes // 2)
                return True
    return False


async def fill_up(stream, nbytes, prefix="k"):
    """Put until the engine stays full. Returns the keys and the error."""
    keys = []
    while True:
        try:
            await stream.put(key := f"{prefix}{len(keys)}", {"x": support.payload(key, nbytes)}, timeout=1)
        except (streamq.Timeout, streamq.StorageError) as error:
            return keys, error
        keys.append(key)


def flip_byte(path, at):
    with open(path, "r+b") as file:
        file.seek(at)
        (byte,) = file.read(1)
        file.seek(at)
        file.write(bytes([byte ^ 1]))


@contextlib.contextmanager
def small_disk(directory, nbytes):
    """A tmpfs in a mount namespace of its own, reached through the /proc entry of the process that holds it."""
    script = f'mount -t tmpfs -o size={nbytes} none "$0" && echo mounted && exec cat'
    command = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-c", script, directory]
    try:
        holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    except FileNotFoundError:
        pytest.skip("there is no unshare command")
    with holder:
        if not holder.stdout.readline():
            pytest.skip("this user may not mount a tmpfs")
        yield Path(f"/proc/{holder.pid}/root{directory}")
