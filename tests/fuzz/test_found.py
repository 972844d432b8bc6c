"""One case of each kind of fault that fuzzing has found. Each is refused with a typed error, and allocates little."""

import struct
import tracemalloc

import pytest
from msgspec.msgpack import Ext, decode, encode

from fuzz.judging import check
from fuzz.targets import bulk_answers, bulk_requests, samples, unit
from streamq import CapacityError, ProtocolError
from streamq.client.pool import Pool
from streamq.units.cut import cut
from streamq.units.format import UnitView
from streamq.units.values import ValueCodec


@pytest.fixture
def refused():
    def refused(target, document):
        tracemalloc.start()
        try:
            accepted = check(target.run, document if isinstance(document, bytes) else encode(document))
            assert not accepted and tracemalloc.get_traced_memory()[1] < 64 << 20
        finally:
            tracemalloc.stop()

    return refused


def edited(target, seed, path, value):
    node = document = decode(list(target.seeds())[seed])
    for step in path[:-1]:
        node = node[step]
    node[path[-1]] = value
    return document


def array(code, dtype, shape, body=b""):
    head = encode([dtype, shape])
    return Ext(code, struct.pack("<I", len(head)) + head + body)


@pytest.mark.parametrize(
    "cell",
    [
        b"\x92",
        encode(Ext(8, b"\x92")),
        encode(Ext(9, b"short")),
        encode(Ext(14, encode([[2], [1]]))),
        encode(array(12, "<fa", [1])),
        encode(array(12, "<i8", [4])),
        encode(array(11, "float32", [1 << 40])),
        encode(array(11, "float32", [4])),
        encode(array(11, "float32", [4], b"1")),
        encode(Ext(1, encode(array(12, "|V0", [1 << 40])))),
    ],
    ids=[
        "cut",
        "text",
        "complex",
        "objects",
        "dtype",
        "array",
        "huge-tensor",
        "uninitialised-tensor",
        "broadcast-tensor",
        "endless",
    ],
)
def test_a_malformed_value(cell):
    with pytest.raises(ProtocolError, match="a value cannot be decoded"):
        ValueCodec(allow_pickle=False).decode_rows([cell], 1)


@pytest.mark.parametrize(
    ("seed", "path", "value"),
    [
        (0, (1, 0, 0, 0), "another field"),
        (0, (1, 0, 1, 0), b"odd"),
        (0, (1, 1, 1, 0), b"odd"),
        (2, (1, 1, 1, 0), b"\x92"),
        (2, (1, 1, 1, 0), encode([7, 7])),
    ],
    ids=["missing-field", "part-of-an-element", "short-scalar", "cut-shape", "wrong-shape"],
)
def test_a_unit_with_malformed_cells(refused, seed, path, value):
    refused(unit, edited(unit, seed, path, value))


@pytest.mark.parametrize(("entry", "offset"), [(0, -(1 << 63)), (1, 0), (3, 1 << 40), (3, (1 << 63) - 1)])
def test_a_unit_whose_table_points_outside_it(refused, entry, offset):
    """The engine cuts units in a task of its own, so any other error there would stop it."""
    memory = memoryview(bytearray(samples.units()[0]))
    UnitView(memory).table[entry] = offset
    refused(unit, [0, before := bytes(memory)])
    with pytest.raises(ProtocolError):
        cut(memory, [0, 2])
    assert memory == before


@pytest.mark.parametrize(
    ("path", "value"),
    [((2, 2), []), ((2, 2, 0, 0), 5), ((2, 2, 0, 1), b"odd"), ((2, 2, 0, 1), b""), ((2, 2, 0, 1), bytes(16))],
    ids=["no-head", "no-layout", "odd-table", "no-table", "short-table"],
)
def test_a_malformed_excerpt(refused, path, value):
    refused(bulk_answers, edited(bulk_answers, 1, path, value))


def test_a_bulk_answer_that_only_claims_to_be_long(refused):
    refused(bulk_answers, b"\xff\xff\xff\xff")


def test_a_batch_that_cannot_be_mapped():
    with pytest.raises(CapacityError, match="cannot get"):
        Pool().take(1 << 60)


@pytest.mark.parametrize("grant", [b"\x92", encode([[], [[1, 0, 0, 1]]])], ids=["cut", "no-fieldset"])
def test_a_malformed_grant(refused, grant):
    refused(bulk_requests, edited(bulk_requests, 0, (0, 1), grant))
