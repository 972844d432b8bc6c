"""Tensors inside values, and narrow integers, from a card and to one."""

import torch

from tests.paths.helpers import on
from tests.support import assert_same


async def test_nested_tensors_leave_their_card_with_the_unit_and_land_on_it_as_a_column(card, start):
    stream = await (await start(hbm="8MiB")).stream("s", tasks=["default"])
    pixels, odd, ids = torch.randn(300, 500), torch.arange(3, dtype=torch.int16), torch.arange(100_000) % 99
    host = {"p": pixels, "small": [odd, odd, pixels[:4]], "host": pixels + 1}
    value = {"p": on(card, pixels), "small": [on(card, each) for each in host["small"]], "host": host["host"]}
    await stream.put("a", {"m": value, "ids": ids, "x": on(card, odd)})
    await stream.submit("b", {"m": value, "ids": ids, "x": on(card, odd)})
    await stream.finish()
    fields = ["m", ("m", "p"), "ids", "x"]
    async with stream.consume(fields, batch_size=2, device=card, timeout=30) as batches:
        batch = await anext(batches)
        assert_same(batch["m"], [host, host])
        for name, wanted in zip(fields[1:], (pixels, ids, odd), strict=True):
            assert str(batch[name].values.device) == card
            assert_same([row.cpu() for row in batch[name]], [wanted] * 2)


async def test_ranges_of_them_land_on_a_card_alone(card, start):
    stream = await (await start(hbm="8MiB")).stream("s", keep=True)
    pixels, ids, slot = torch.randn(300, 500), torch.arange(100_000) % 99, on(card, torch.zeros(8192))
    await stream.put("a", {"m": {"p": on(card, pixels)}, "ids": ids, "x": on(card, pixels[0])})
    wanted = {("m", "p"): pixels, "ids": ids, "x": pixels[0]}
    batch = await stream.get(["a"], list(wanted), into=slot, ranges=dict.fromkeys(wanted, slice(101, 110)))
    assert_same([batch[name][0].cpu() for name in wanted], [whole[101:110] for whole in wanted.values()])
