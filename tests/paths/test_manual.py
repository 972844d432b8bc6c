"""The manual's fragments that need a card."""

import torch

from tests.support.manual import block


async def test_a_put_from_a_card_and_a_batch_on_it(card, sq, capsys):
    fragment = block("devices.md", "ids_on_card").given(
        {"4GiB": "4MiB", "npu:0": card, "batch_size=256": "batch_size=1", "# both on the card": "; break"}
    )
    seen, ids = [], torch.arange(5)

    def train(values, offsets):
        seen.append((str(values.device), str(offsets.device), values.cpu().tolist()))

    names = await fragment.run(address=sq.address, ids_on_card=ids.to(card), ids_on_host=ids, train=train)
    assert seen == [(card, card, ids.tolist())]
    await block("devices.md", "in batch.paths").run(batch=names["batch"])
    assert capsys.readouterr().out.startswith(names["batch"].paths[0].path)
