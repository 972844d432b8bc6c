"""Two long samples with a value of every kind that is stored in its own way, and a check of ranges of them."""

import numpy as np
import torch

TOKENS = 32_768
FIELDS = ["plain", "narrow", "equal", "shared", "appended", "array", ("inside", "deep", "x")]


async def put_long(stream):
    """Returns each field's rows. Those of `equal` and of `shared` are alike. A row is 2 MiB as it is stored."""

    def row():
        return torch.randn(TOKENS, 16)

    rows = {field: [row()] * 2 if field in ("equal", "shared") else [row(), row()] for field in FIELDS}
    rows["narrow"] = [torch.randint(128, (TOKENS, 8, 8), dtype=torch.int16) for _ in range(2)]
    rows["array"] = [each.numpy() for each in rows["array"]]
    await stream.put_shared(["a", "b"], {"shared": rows["shared"][0]})
    for index, key in enumerate("ab"):
        for name in "plain", "narrow", "equal", "array":
            await stream.put(key, {name: rows[name][index]})
        await stream.put(key, {"inside": {"deep": {"x": rows[FIELDS[-1]][index]}, "other": torch.randn(TOKENS)}})
        for chunk in rows["appended"][index].split(2048):
            await stream.append(key, {"appended": chunk})
    return rows


async def put_ballast(stream):
    """The oldest samples are the last to spill. In 6 MiB, these leave no room for a long row to stay."""
    for index in range(7):
        await stream.put(f"ballast{index}", {"x": torch.randn(100 * 1024)})


async def check_ranges(stream, rows, field, slices, **options):
    """Returns the batch, and the bytes of its values."""
    batch = await stream.get(["a", "b"], [field], ranges={field: slices}, **options)
    slices = [slices] * 2 if isinstance(slices, slice) else slices
    for got, row, each in zip(batch[field], rows[field], slices, strict=True):
        assert type(got) is type(row) and got.dtype == row.dtype and np.array_equal(got, row[each]), (field, each)
    assert batch.ranges(field) == [(TOKENS, (range(TOKENS)[each],)) for each in slices]
    return batch, sum(got.nbytes for got in batch[field])
