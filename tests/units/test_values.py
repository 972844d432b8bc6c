"""The value codec."""

import fractions

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from streamq import SchemaError
from streamq.units.values import DEPTH_MAX, ValueCodec
from tests.support import assert_same
from tests.units.strategies import objects, tensors

CODEC = ValueCodec(allow_pickle=False)


def decode(cell, codec=CODEC):
    return codec.decode_rows([cell], 1)[0]


@given(st.lists(objects | tensors(), max_size=4))
def test_values_round_trip_exactly(values):
    assert_same(CODEC.decode_rows(list(map(CODEC.encode, values)), len(values)), values)


@given(
    st.lists(
        st.none()
        | st.booleans()
        | st.integers(-(2**65), 2**65)
        | st.floats()
        | st.sampled_from(["", "é", "\ud800", b"x"])
    )
)
def test_the_fast_path_writes_the_same_bytes(values):
    cells = CODEC.encode_plain(values, set(map(type, values)))
    needs_extension = any(v == "\ud800" or (type(v) is int and not -(2**63) <= v < 2**64) for v in values)
    assert cells == (None if needs_extension else list(map(CODEC.encode, values)))


def test_a_decoded_array_is_writable_and_private():
    cell = CODEC.encode([torch.zeros(3), torch.zeros(3).numpy()])
    for array in decode(cell):
        array += 1
    assert not any(array.any() for array in decode(cell))


def test_nesting_is_bounded():
    value = 0
    for _ in range(DEPTH_MAX):
        value = (value,)
    assert decode(CODEC.encode(value)) == value
    cycle = []
    cycle.append(cycle)
    for refused in ((value,), cycle):
        with pytest.raises(SchemaError, match="nests"):
            CODEC.encode(refused)


def test_pickle_needs_consent_on_both_sides():
    value, trusting = {"f": fractions.Fraction(1, 3)}, ValueCodec(allow_pickle=True)
    with pytest.raises(SchemaError, match=r"Fraction.*allow_pickle"):
        CODEC.encode(value)
    with pytest.raises(SchemaError, match="allow_pickle"):
        decode(trusting.encode(value))
    assert decode(trusting.encode(value), trusting) == value
    with pytest.raises(SchemaError, match="cannot be pickled"):
        trusting.encode(item for item in ())
