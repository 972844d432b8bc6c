"""The unit format, and the packer that fills it."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from streamq import ProtocolError
from streamq.units.blocks import draft_of
from streamq.units.format import ALIGN, Blueprint, Column, Kind, UnitView, layout_of
from streamq.units.pack import Draft
from streamq.units.values import ValueCodec

CODEC = ValueCodec(allow_pickle=False)


def unit(columns):
    draft = Draft(2, columns.items(), CODEC)
    memory = memoryview(bytearray(draft.nbytes))
    draft.write(memory)
    return memory


@given(st.integers(1, 5), st.lists(st.text(min_size=1, max_size=9), max_size=5, unique=True), st.data())
def test_any_run_of_rows_can_be_cut_out(rows, names, data):
    table = [data.draw(st.lists(st.binary(max_size=70), min_size=rows, max_size=rows)) for _ in names]
    layout = layout_of(tuple(Column(name, Kind.OBJECT) for name in names))
    blueprint = Blueprint(layout, rows, [map(len, cells) for cells in table])
    memory = memoryview(bytearray(b"\xff" * blueprint.nbytes))
    for cells, (start, end) in zip(table, blueprint.regions, strict=True):
        assert start % ALIGN == 0
        memory[start:end] = b"".join(cells)
    blueprint.write_head(memory)

    view = UnitView(memory)
    assert (view.rows, view.nbytes, list(view.layout.values)) == (rows, len(memory), names)
    assert view.nbytes % ALIGN == 0
    row = data.draw(st.integers(0, rows))
    count = data.draw(st.integers(0, rows - row))
    for column, cells in enumerate(table):
        assert view.cells(column, row, count) == b"".join(cells[row : row + count])


@given(st.integers(0, 127), st.integers(0, 255), st.integers(0, 256))
def test_a_damaged_head_is_read_or_refused(at, byte, length):
    memory = unit({"x": [torch.ones(3), None], "s": ["a", "b"]})
    memory[at] = byte
    try:
        view = UnitView(memory[:length])
    except ProtocolError:
        return
    assert len(view.table) == len(view.layout.columns) * (view.rows + 1)


@pytest.mark.parametrize(("at", "message"), [(0, "no header"), (4, "version"), (11, "cut short"), (24, "layout")])
def test_damage_is_named(at, message):
    memory = unit({"s": ["a", "b"]})
    memory[at] = 7
    with pytest.raises(ProtocolError, match=message):
        UnitView(memory)


def test_a_dense_column_packs_like_its_rows():
    for dense in (torch.arange(2.0), torch.arange(6).view(2, 3), torch.arange(12).view(3, 2, 2).transpose(0, 1)):
        assert unit({"x": dense}) == unit({"x": list(dense)})


_DTYPES = st.sampled_from([torch.int64, torch.bool, torch.bfloat16, torch.complex64])
_SHAPES = st.lists(st.integers(0, 3), max_size=3)
_VALUES = st.none() | st.integers(-(2**70), 2**70) | st.text() | st.binary() | st.just({"a": 1}) | st.just([(1,)])


@given(st.none() | st.integers(1, 3), st.data())
def test_a_unit_of_blocks_has_the_bytes_of_any_other(rows, data):
    def tensor():
        shape = [rows] * bool(rows) + data.draw(_SHAPES)
        made = (torch.arange(2 * math.prod(shape)) % 7).to(data.draw(_DTYPES))
        return (made[::2] if data.draw(st.booleans()) else made[: len(made) // 2]).reshape(shape).conj()

    kinds = data.draw(st.lists(st.booleans(), max_size=5))
    values = [tensor() if rows or is_tensor else data.draw(_VALUES) for is_tensor in kinds]
    names = tuple(f"f{index}" for index in range(len(values)))
    quick = draft_of(names, values, rows, CODEC)
    if quick is None:
        assert any(value == [(1,)] or type(value) is int for value in values if not torch.is_tensor(value))
        return
    full = Draft(rows or 1, zip(names, values if rows else [[value] for value in values], strict=True), CODEC)
    written = [memoryview(bytearray(draft.nbytes)) for draft in (quick, full)]
    quick.write(written[0])
    full.write(written[1])
    assert (written[0], quick.lengths, quick.layout.encoded) == (written[1], full.lengths, full.layout.encoded)
