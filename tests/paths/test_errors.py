"""Each misuse or shortage of a card gets an error that names it, and leaves the client usable."""

import pytest
import torch

import streamq
from tests import standin
from tests.paths.helpers import assert_payloads, fill, names, slot_on

MiB = 1 << 20


async def test_a_missing_device(card, kept):
    with pytest.raises(streamq.DeviceError, match=r"there is no \w+:99: this process sees"):
        kept.consume(["x"], batch_size=1, device=f"{card.partition(':')[0]}:99")
    with pytest.raises(streamq.DeviceError, match="not a supported accelerator"):
        kept.consume(["x"], batch_size=1, device="tpu:0")


async def test_slots_on_the_wrong_device(card, client, kept):
    with pytest.raises(streamq.DeviceError, match=f"one slot is on {card} and another on cpu"):
        client.register_buffers([slot_on(card), slot_on("cpu")])
    with pytest.raises(streamq.DeviceError, match="the slots are on the CPU"):
        kept.consume(["x"], batch_size=1, into=client.register_buffers([slot_on("cpu")]), device=card)
    with pytest.raises(streamq.DeviceError, match=f"the slots are on {card}"):
        kept.consume(["x"], batch_size=1, into=client.register_buffers([slot_on(card)]), device="cpu")


async def test_a_slot_in_a_private_format(client):
    with standin.install("npu"):
        import torch_npu

        with pytest.raises(streamq.DeviceError, match="private format 29"):
            client.register_buffers([torch_npu.npu_format_cast(slot_on("npu:0"), 29)])


async def test_a_slot_that_is_too_small(card, kept):
    await fill(kept, "cpu", ["k"])
    with pytest.raises(streamq.CapacityError, match="its slot has 1024"):
        await kept.get(["k"], into=slot_on(card, 1024))


async def test_a_budget_that_the_card_cannot_hold(rig, card, client, kept):
    async with streamq.connect(client.address, hbm=2 * rig.device.memory_bytes) as sq:
        stream = await sq.stream(kept.name)
        with pytest.raises(streamq.CapacityError, match=f"{card} is out of memory.*smaller HBM budget") as caught:
            await fill(stream, card, ["k"])
        assert isinstance(caught.value, streamq.DeviceError)
        await fill(stream, "cpu", ["k"])
        assert_payloads(await stream.get(["k"]), ["k"])


async def test_a_card_that_fills_up_loses_no_sample(runtime, shared_address, stream):
    card = f"{runtime.vendor}:0"
    async with streamq.connect(shared_address) as sq:
        stream, value = await sq.stream(stream.name), torch.zeros(2 * MiB, dtype=torch.uint8, device=card)
        await fill(stream, "cpu", names(2), MiB)
        runtime.memory_limit = 3 * MiB
        with pytest.raises(streamq.DeviceError, match="out of memory"):
            await stream.put("refused", {"x": value.view(torch.int64)})
        async with stream.consume(["x"], batch_size=2, device=card, timeout=30) as batches:
            with pytest.raises(streamq.DeviceError, match="out of memory"):
                await anext(batches)
        runtime.memory_limit = 64 * MiB
        async with stream.consume(["x"], batch_size=2, device=card, timeout=30) as batches:
            assert_payloads(await anext(batches), names(2))


async def test_one_put_takes_tensors_of_one_card(rig, card, kept):
    with pytest.raises(streamq.SchemaError, match="put each card's fields separately"):
        await kept.put("k", {"a": torch.ones(1, device=card), "b": torch.ones(1, device=str(rig.other))})


async def test_nothing_is_cast(card, kept):
    await kept.put("a", {"x": torch.ones(1, device=card)})
    with pytest.raises(streamq.SchemaError, match="float32"):
        await kept.put("b", {"x": torch.ones(1, dtype=torch.float16, device=card)})


class Sharded(torch.Tensor):
    """Like a DTensor on a card, for which a mere reshape may be a collective call."""

    is_cpu = False

    def __tensor_flatten__(self):
        return [], None

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        raise AssertionError(f"{function} was called")


async def test_a_distributed_tensor_is_refused_untouched(card, kept):
    weight = torch.Tensor._make_wrapper_subclass(Sharded, (4, 4))
    Sharded.device = torch.device(card)
    with pytest.raises(streamq.SchemaError, match=r"field 'w'.*distributed"):
        await kept.put("k", {"w": weight})
