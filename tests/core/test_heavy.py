"""Heavy values: tensors inside other values, equal values that are stored once, and narrow integers."""

import asyncio
import contextlib
import dataclasses
import fractions
import gc
import threading
import weakref

import numpy as np
import pytest
import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict

import streamq
from streamq.client.read import leaves
from streamq.errors import CapacityError, SchemaError
from streamq.paths import shm
from streamq.paths.driver import Source
from streamq.units import pack, study
from streamq.units.format import layout_of
from tests.support import eventually

KiB, MiB = 1 << 10, 1 << 20


def image(seed, rows=300):
    return torch.randn(rows, 1176, generator=torch.Generator().manual_seed(seed))


def experts(seed, tokens=2000):
    return torch.randint(128, (tokens, 48, 8), dtype=torch.int16, generator=torch.Generator().manual_seed(seed))


def same(got, wanted):
    if isinstance(wanted, torch.Tensor):
        return type(got) is torch.Tensor and got.dtype == wanted.dtype and torch.equal(got, wanted)
    if type(got) is not type(wanted):
        return False
    if isinstance(wanted, np.ndarray):
        return got.dtype == wanted.dtype and np.array_equal(got, wanted)
    if isinstance(wanted, dict):
        return list(got) == list(wanted) and all(same(got[key], item) for key, item in wanted.items())
    if isinstance(wanted, list | tuple):
        return len(got) == len(wanted) and all(map(same, got, wanted))
    return same(vars(got), vars(wanted)) if dataclasses.is_dataclass(wanted) else got == wanted


async def held(stream, client):
    return (await client.stats())["streams"][stream.name]["bytes_held"]


def nested(seed):
    return {
        "pixels": image(seed),
        "grid": torch.tensor([1, 2, 3]),
        "turns": [{"shot": np.full((100, 200), seed, np.float32), "png": bytes([seed]) * 700_000}, (image(9, 10).T,)],
        "ids": np.arange(20_000) + seed,
        "odd": {
            1: bytearray(20_001),
            "half": torch.ones(9001, dtype=torch.bfloat16),
            "be": np.arange(9000, dtype=">i8"),
        },
        "numbers": [[0.5] * 1000, [1 << 70, 1]],
    }


@dataclasses.dataclass
class Episode:
    pixels: torch.Tensor
    parts: list


@pytest.mark.parametrize("items", [1000, MiB, 8 * MiB])
async def test_a_value_that_has_been_put_is_freed_without_the_collector(start, items):
    stream, watched = await (await start(memory="512MiB")).stream("s"), []
    gc.disable()
    try:
        for number, outlier in enumerate([1 << 40, 0, 0]):  # wider than it looks, new, and repeated
            value = torch.zeros(items, dtype=torch.int64)
            value[3] = outlier
            watched.append(weakref.ref(value))
            await stream.put(f"k{number}", {"x": {"nested": value}})
            del value
        await eventually(lambda: all(each() is None for each in watched))
    finally:
        gc.enable()


@pytest.mark.parametrize("copy", [True, False])
async def test_nested_values_come_back_in_their_containers_and_are_private(stream, copy):
    await asyncio.gather(*(stream.put(f"k{i}", {"v": nested(i % 2), "raw": b"x" * 100_000}) for i in range(3)))
    await stream.put("small", {"v": {"a": 1}, "raw": b""})
    batch = await stream.get(["k2", "small", "k1", "k0"], copy=copy)
    assert same(batch["v"], [nested(0), {"a": 1}, nested(1), nested(0)])
    assert batch["raw"] == [b"x" * 100_000, b"", b"x" * 100_000, b"x" * 100_000]
    batch["v"][0]["pixels"].zero_()
    batch["v"][0]["ids"][:] = 0
    assert same(batch["v"][3], nested(0))
    assert same((await stream.get(["k2"]))["v"], [nested(0)])


async def test_a_nested_tensor_outlives_its_batch_and_its_slot(client, stream):
    kept = []
    buffers = client.register_buffers([torch.empty(KiB, dtype=torch.uint8)])
    for seed in range(4):
        await stream.put(f"k{seed}", {"v": {"pixels": image(seed), "array": image(seed).numpy() + 1}})
    await stream.finish()
    async for batch in stream.consume(["v"], batch_size=1, into=buffers):
        kept.append(batch["v"][0].pop("pixels" if len(kept) % 2 else "array"))
    assert same(kept, [image(0).numpy() + 1, image(1), image(2).numpy() + 1, image(3)])


async def test_tensors_in_tensordicts_and_pickles_are_stored_once_too(shared_address):
    async with streamq.connect(shared_address, allow_pickle=True) as client:
        stream = await client.stream("pickles")
        inner = TensorDict({"pixels": image(0), "n": {"ids": torch.arange(300)}}, [300])
        inner["name"], inner["each"] = NonTensorData("a", batch_size=[300]), NonTensorStack(*range(300))
        shared, offset = list(range(1000)), 3
        for key in "abc":
            episode = Episode(image(0), [shared, shared, image(0).requires_grad_(), fractions.Fraction(1, 3)])
            await stream.put(key, {"episode": episode, "td": inner.clone(), "f": {"add": lambda x: x + offset}})
        assert await held(stream, client) < 1.2 * image(0).nbytes
        batch = await stream.get(["a", "c"])
        assert same(batch["episode"], [episode, episode])
        parts, td = batch["episode"][0].parts, batch["td"][1]
        assert parts[0] is parts[1] and parts[2].requires_grad
        assert (td.batch_size, td["name"], td.get("each").tolist()) == (inner.batch_size, "a", list(range(300)))
        assert same([td["pixels"], td["n", "ids"]], [image(0), torch.arange(300)])
        assert batch["f"][0]["add"](1) == 4
        await client.delete_stream("pickles")


async def test_equal_values_are_held_once_whoever_puts_them_and_go_with_their_last_sample(start):
    sq = await start(memory="128MiB")
    stream, nbytes = await sq.stream("s"), image(0).nbytes
    async with streamq.connect(sq.address) as other:
        theirs = await other.stream("s")
        await asyncio.gather(
            *(s.put(f"{s is stream}{i}", {"m": {"p": image(0)}}) for s in (stream, theirs) for i in range(4))
        )
    await stream.put_many(["a", "b"], {"top": torch.stack([image(0), image(0)])})
    stats = (await sq.stats())["streams"]["s"]
    assert nbytes < stats["bytes_held"] < 1.1 * nbytes and 10 * nbytes < stats["bytes_put"] < 10.1 * nbytes
    await stream.delete([f"{mine}{i}" for mine in (True, False) for i in range(4)])
    await stream.put("a", {"top": image(0)})  # over itself
    await stream.put("b", {"top": image(1, 1)})
    assert same(list((await stream.get(["a", "b"]))["top"]), [image(0), image(1, 1)])
    await stream.delete(["a"])
    assert await held(stream, sq) < 100 * KiB
    await stream.put("again", {"top": image(0)})  # which its client takes for known
    assert same((await stream.get(["again"]))["top"][0], image(0))


@pytest.mark.parametrize("at", [0, 2 * MiB - 1, 2 * MiB, 5 * MiB - 1])
async def test_a_value_that_differs_in_one_byte_is_another(stream, at):
    one, other = torch.zeros(5 * MiB, dtype=torch.uint8), torch.zeros(5 * MiB, dtype=torch.uint8)
    other[at] = 1
    await stream.put_many(["a", "b", "c"], {"x": [one, other, one.view(5, -1)]})
    assert same(list((await stream.get(["a", "b", "c"]))["x"]), [one, other, one.view(5, -1)])
    await stream.delete(["a", "b", "c"])


@pytest.mark.parametrize(
    ("dtype", "least", "most", "width"),
    [
        (torch.int16, 0, 255, 1),
        (torch.int16, 0, 256, 2),
        (torch.int16, -128, 127, 1),
        (torch.int16, -1, 128, 2),
        (torch.int32, -100, 32767, 2),
        (torch.int64, -100, 151_000, 4),
        (torch.int64, 0, 1 << 31, 8),
        (torch.int64, -(1 << 63), 0, 8),
    ],
)
async def test_integers_are_held_narrow_and_come_back_exact(client, stream, dtype, least, most, width):
    long, middling = torch.zeros(1_200_000, dtype=dtype), torch.zeros(40_000, dtype=dtype)
    for tensor in long, middling:
        tensor[0], tensor[-1] = least, most
    rows = [long, None, torch.ones(3, dtype=dtype), middling]
    await stream.put_many(list("abcd"), {"x": rows})
    assert await held(stream, client) // 1_240_000 == width
    for copy in True, False:
        assert same(list((await stream.get(list("abcd"), copy=copy))["x"]), rows)
    await stream.finish()
    async for batch in stream.consume(["x"], batch_size=4, layout="padded", pad_side="left"):
        assert same([batch["x"].values[0], batch["x"].values[3, -40_000:]], [long, middling])


async def test_values_that_are_written_in_place_are_left_as_they_are(client, stream):
    async with stream.reserve("k", {"x": ((MiB,), torch.int64)}, {"m": {"p": image(0)}}) as out:
        out["x"].fill_(1)
    assert await held(stream, client) > 8 * MiB
    assert same((await stream.get(["k"]))["m"], [{"p": image(0)}])
    await stream.delete(["k"])


async def test_appended_and_submitted_values_have_leaves_too(stream):
    value = {"p": image(0), "a": np.ones(9000)}
    await stream.submit("k", {"m": value, "e": experts(0)})
    value["p"].zero_(), value["a"].fill(0)
    for seed in range(2):
        await stream.append("k", {"turns": [{"p": image(seed)}], "routes": experts(seed)})
    await stream.flush()
    batch = await stream.get(["k"])
    assert same(batch["m"], [{"p": image(0), "a": np.ones(9000)}])
    assert same(batch["turns"], [[{"p": image(0)}, {"p": image(1)}]])
    assert same(batch["routes"][0], torch.cat([experts(0), experts(1)]))


async def test_a_value_inside_a_dict_is_a_column_and_only_it_moves(client, stream):
    pixels, grid, name, shot = ("m", "pixels"), ("m", "grid"), ("m", "about", "name"), ("m", "shot")
    for key, seed in ("a", 0), ("b", 1):
        value = {"pixels": image(seed), "grid": torch.tensor([seed]), "about": {"name": key}, "other": image(5)}
        await stream.put(key, {"m": value | {"shot": np.ones(9000)}})
    await stream.put("text", {"m": {}})
    batch = await stream.get(["a", "text", "b"], [pixels, grid, name])
    assert same(list(batch[pixels]), [image(0), None, image(1)])
    assert same(list(batch[grid]), [torch.tensor([0]), None, torch.tensor([1])])
    assert (batch.fields, batch[name]) == ([pixels, grid, name], ["a", None, "b"])
    assert sum(path.nbytes for path in batch.paths) < 2.1 * image(0).nbytes
    assert same((await stream.get(["a", "b"], [pixels])).to_tensordict()[pixels][1], image(1))
    batch = await stream.get(["a"], ["m", shot])
    assert same(batch[shot], [np.ones(9000)]) and not np.shares_memory(batch[shot][0], batch["m"][0]["shot"])
    with pytest.raises(SchemaError, match="is not a dict"):
        await stream.get(["a"], [(*name, "x")])
    await stream.finish()
    slot = torch.empty(8 * MiB, dtype=torch.uint8)
    async for batch in stream.consume(
        [pixels], batch_size=3, into=client.register_buffers([slot]), layout={pixels: "packed"}
    ):
        assert same(batch[pixels].values, torch.cat([image(0), image(1)]))
        assert batch[pixels].values.data_ptr() == slot.data_ptr()


async def test_heavy_values_spill_are_saved_and_come_back_once(start, tmp_path):
    async def check(stream):
        for group in range(6):
            batch = await stream.get([f"{group}-{member}" for member in range(4)])
            assert same(batch["m"], [{"p": image(group, 900)}] * 4)
            assert same(list(batch["e"]), [experts(4 * group + member, 200) for member in range(4)])

    options = {"memory": "16MiB", "data_dir": tmp_path / "data", "spill_dir": tmp_path / "spill"}
    async with streamq.start(**options) as sq:
        stream = await sq.stream("s", durable=True)
        for group in range(6):
            fields = [{"m": {"p": image(group, 900)}, "e": experts(4 * group + member, 200)} for member in range(4)]
            await asyncio.gather(*(stream.put(f"{group}-{member}", each) for member, each in enumerate(fields)))
        await check(stream)
        await sq.checkpoint(tmp_path / "saved")
        once = await held(stream, sq)
    assert once < 6.6 * image(0, 900).nbytes
    for directory in "data", "saved":
        assert sum(file.stat().st_size for file in (tmp_path / directory).iterdir()) < 1.1 * once
    for sq in await start(**options), await start(memory="128MiB"):
        if not await sq.streams():
            await sq.restore(tmp_path / "saved")
        await check(stream := await sq.stream("s"))
        await stream.put("more", {"m": {"p": image(5, 900)}})
        assert await held(stream, sq) < once + 64 * KiB


async def test_a_large_put_and_get_leave_the_callers_loop_free(start, monkeypatch):
    threads = []

    def noting(function):
        return lambda jobs, nbytes: (
            threads.extend([threading.current_thread().name] * bool(jobs)) or function(jobs, nbytes)
        )

    stream = await (await start(memory="256MiB")).stream("s")
    for module in study, pack, shm, leaves:
        monkeypatch.setattr(module, "run_all", noting(module.run_all))
    value = torch.arange(16 * MiB)
    await stream.put("k", {"m": {"x": value}})
    assert same((await stream.get(["k"]))["m"], [{"x": value}])
    assert len(threads) >= 2 and "MainThread" not in threads


async def test_what_would_never_end_is_refused_at_once(stream):
    for kind in list, tuple:
        value = kind([1, 2])
        for _ in range(39):
            value = kind([value, value])
        with pytest.raises(SchemaError, match="as often as it appears"):
            await stream.put("k", {"v": value})
    with pytest.raises(SchemaError, match="as often as it appears"):
        await stream.put("k", {"v": ["x" * MiB] * MiB})
    with pytest.raises(SchemaError, match="items"):
        await stream.put("k", {}, tags={"t": [[[[0] * 1024] * 1024] * 1024] * 1024})
    huge = torch.zeros(1).expand(MiB, MiB)
    for call in stream.put, stream.submit:
        for value in huge, {"inside": huge}:
            with pytest.raises(CapacityError, match="memory="):
                await call("k", {"v": value})


async def test_what_is_not_a_tensor_in_a_tensordict_keeps_its_own_batch_size(stream):
    each = NonTensorStack(*[NonTensorStack(row, -row) for row in (1, 2, 3)])
    value = TensorDict({"each": each, "all": NonTensorData("x", batch_size=[3, 4])}, [3])
    await stream.put("k", {"value": value})
    got = (await stream.get(["k"]))["value"][0]
    assert (got.get("each").batch_size, got.get("each").tolist()) == ((3, 2), each.tolist())
    assert got.get("all").batch_size == (3, 4)


async def test_a_put_may_have_one_value_that_was_freed_and_one_that_is_new(stream):
    old, new = torch.rand(2, 200_000)
    await stream.put("a", {"x": old})
    await stream.delete(["a"])
    await asyncio.wait_for(stream.put("b", {"x": old, "y": new}), 60)
    batch = await stream.get(["b"])
    assert torch.equal(batch["x"][0], old) and torch.equal(batch["y"][0], new)


async def test_a_strided_tensor_is_put_once_its_layout_has_left_the_cache(stream):
    strided = torch.arange(10)[::2]
    for key in "ab":
        await stream.put(key, {"x": strided})
        layout_of.cache_clear()
    assert torch.equal((await stream.get(["b"]))["x"][0], strided)


async def test_only_a_value_that_may_be_a_repeat_is_read_before_it_is_copied(stream, monkeypatch):
    ahead, hashing = [], study.Hashing
    monkeypatch.setattr(study, "Hashing", lambda leaf: ahead.append(leaf) or hashing(leaf))
    await asyncio.gather(*(stream.put(f"k{seed}", {"v": image(seed)}) for seed in range(4)))
    assert not ahead
    await stream.put("again", {"v": image(2)})
    assert len(ahead) == 1 and same(list((await stream.get(["k1", "again"]))["v"]), [image(1), image(2)])
    await stream.delete(["k3"])
    await stream.put("back", {"v": image(3)})
    assert len(ahead) == 2 and same((await stream.get(["back"]))["v"][0], image(3))


@pytest.mark.parametrize("seen_before", [False, True])
async def test_a_value_that_is_changed_during_its_put_reaches_no_other_sample(stream, monkeypatch, seen_before):
    value, run_all = image(0), pack.run_all
    if seen_before:
        await stream.put("gone", {"v": image(0)})
        await stream.delete(["gone"])

    def changing(jobs, nbytes):
        value[150, 7] += any(getattr(job.func, "__name__", "") == "_hash" for job in jobs)
        run_all(jobs, nbytes)

    with monkeypatch.context() as patch, contextlib.suppress(SchemaError):
        patch.setattr(pack, "run_all", changing)
        await stream.put("careless", {"v": value})
    assert not same(value, image(0))
    await stream.put("careful", {"v": image(0)})
    assert same((await stream.get(["careful"]))["v"][0], image(0))


@pytest.mark.parametrize(("tokens", "outlier"), [(2000, -1), (2000, 256), (70_000, 300)])
async def test_an_integer_that_does_not_fit_the_guessed_type_comes_back_exact(start, tokens, outlier):
    stream = await (await start(memory="512MiB")).stream("s")
    values = [experts(0), experts(1, tokens), experts(2)]
    values[1][tokens // 2, 5, 3] = outlier
    await asyncio.gather(*(stream.put(f"k{i}", {"v": value}) for i, value in enumerate(values)))
    assert not stream._coalescer._blobs.guessing
    assert same(list((await stream.get(["k0", "k1", "k2"]))["v"]), values)


@pytest.mark.parametrize(("dtype", "items"), [(torch.float32, 300_000), (torch.int64, 20_000), (torch.float32, 1000)])
async def test_a_tensor_may_be_moved_while_its_put_waits_and_is_refused_if_it_is_freed(
    stream, monkeypatch, dtype, items
):
    wanted, place = torch.arange(items, dtype=dtype), stream._coalescer._place

    async def put(change):
        value = wanted.add_(1).clone()  # one that the engine has would not be read
        monkeypatch.setattr(stream._coalescer, "_place", lambda *args: (change(value), place(*args)))
        await stream.put_many(["a", "b"], {"x": [wanted[:3], value]})

    def move(value):
        old.append(value.data)
        value.data = value.clone()
        old[-1].fill_(7)  # as the next owner of that memory would

    old = []
    with pytest.raises(SchemaError, match="storage has been freed"):
        await put(lambda value: value.untyped_storage().resize_(0))
    await put(move)
    assert same((await stream.get(["b"]))["x"][0], wanted)
    if items > 1000:
        with pytest.raises(SchemaError, match="was changed"):
            await put(lambda value: value.set_(torch.ones(3, dtype=dtype)))


async def test_a_large_put_that_is_stored_narrow_or_has_many_leaves_leaves_the_loop_free(stream, monkeypatch):
    threads = []

    def note(owner, name):
        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: threads.append(threading.current_thread()) or function(*args))

    mask = torch.ones(7 * MiB, dtype=torch.int64)
    note(pack.Draft, "write")
    await stream.put("k", {"mask": mask})
    monkeypatch.undo()
    note(study, "_guess")
    await stream.put_many(map(str, range(512)), {"mask": mask.view(512, -1)})
    assert len(threads) == 513 and threading.main_thread() not in threads


def test_an_empty_copy_may_lie_among_long_ones():
    source, target = Source("dram", memoryview(bytearray(b"x" * MiB))), bytearray(8 * MiB)
    half = MiB // 2
    shm.gather([(source, 0, at, n) for at in range(0, len(target), half) for n in (0, half)], memoryview(target))
    assert target == b"x" * len(target)
