"""Hypothesis strategies for every kind of value that a field can hold."""

import math
import random
from collections import OrderedDict

import numpy as np
import torch
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

_NAMES = (
    "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64 complex128 "
    "float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu"
)
DTYPES = [getattr(torch, name) for name in _NAMES.split() if hasattr(torch, name)]


def noise(shape, dtype, seed=0):
    """Any bit patterns that the dtype allows, NaNs included."""
    count = math.prod(shape)
    raw = torch.tensor(list(random.Random(seed).randbytes((count + 1) * dtype.itemsize)), dtype=torch.uint8)
    return (raw % 2 if dtype == torch.bool else raw).view(dtype)[:count].view(shape)


@st.composite
def tensors(draw, dtype=None, ranks=(0, 3)):
    dtype = dtype or draw(st.sampled_from(DTYPES))
    shape = draw(st.lists(st.integers(0, 4), min_size=ranks[0], max_size=ranks[1]))
    seed, form = draw(st.integers(0, 255)), draw(st.sampled_from(["dense", "strided", "reversed", "expanded"]))
    if form == "strided":
        return noise([*shape, 2], dtype, seed)[..., 1]
    if form == "reversed":
        return noise(shape[::-1], dtype, seed).permute(list(reversed(range(len(shape)))))
    if form == "expanded":
        return noise([1] * len(shape), dtype, seed).expand(shape)
    return noise(shape, dtype, seed)


_text = st.text(st.sampled_from("ak \0é雪🙂\ud800\udfff"), max_size=6)
_integers = st.integers() | st.builds(
    lambda bits, sign, step: sign * 2**bits + step, *map(st.sampled_from, [(7, 63, 64, 200), (1, -1), (-1, 0, 1)])
)
_keys = st.none() | st.booleans() | _integers | _text | st.binary(max_size=6) | st.tuples(_integers, _text)
_records = st.just(np.dtype([("a", "<i2"), ("b", ">f8", (2,))]))
_arrays = npst.arrays(
    npst.scalar_dtypes() | _records | st.sampled_from(["U3", "S3"]),
    npst.array_shapes(min_dims=0, min_side=0, max_side=3),
)
_leaves = st.one_of(
    _keys,
    st.floats(),
    st.complex_numbers(),
    st.binary(max_size=6).map(bytearray),
    st.lists(st.integers(0, 9), max_size=3).map(torch.Size),
    st.sets(_keys, max_size=3),
    st.frozensets(_keys, max_size=3),
    _arrays,
    _arrays.map(lambda array: array.T[()]),
)


def _containers(items):
    lists, dicts = st.lists(items, max_size=3), st.dictionaries(_text | _keys, items, max_size=3)
    objects = lists.map(lambda values: np.fromiter(values, object, len(values)))
    return lists | lists.map(tuple) | dicts | dicts.map(OrderedDict) | objects


_nested = st.recursive(_leaves | tensors(), _containers, max_leaves=6)
objects = _leaves | _containers(_nested)
"""Anything but a bare tensor."""


def columns(rows):
    """One field's values: of one kind and dtype, or None."""
    dtypes = st.sampled_from(DTYPES)
    kinds = st.just(objects) | dtypes.map(lambda d: tensors(d, (0, 0))) | dtypes.map(lambda d: tensors(d, (1, 3)))
    return kinds.flatmap(
        lambda kind: (
            st.lists(kind, min_size=rows, max_size=rows) | st.lists(st.none() | kind, min_size=rows, max_size=rows)
        )
    )
