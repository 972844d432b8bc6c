"""One case of each kind of fault that fuzzing has found. None may hang, or allocate much."""

import struct
import tracemalloc

import pytest
from msgspec.msgpack import Ext, decode, encode

from fuzz.judging import check
from fuzz.targets import bulk_answers, bulk_requests, checkpoint, control, journal, samples, unit
from streamq import CapacityError, ProtocolError
from streamq.engine.catalog.records import Put
from streamq.protocol import messages as p
from streamq.units.cut import cut
from streamq.units.format import UnitView
from streamq.units.private_memory import HostPool
from streamq.units.values import ValueCodec

pytestmark = pytest.mark.timeout(60)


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


def test_rows_beside_leaves_that_are_whole_elements_only_together(refused):
    refused(unit, [6, [[["narrow", 2, "int64"], [b"", b"half", b"half"]], [["narrow", 5], []]]])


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
        HostPool().take(1 << 60)


@pytest.mark.parametrize("grant", [b"\x92", encode([[], [[1, 0, 0, 1]]])], ids=["cut", "no-fieldset"])
def test_a_malformed_grant(refused, grant):
    refused(bulk_requests, edited(bulk_requests, 0, (0, 1), grant))


def test_a_rank_that_resumes_with_a_step_that_it_has_acknowledged():
    ranks = [p.ConsumeOptions(fields=["x"], batch_size=2, rank=rank, world_size=2) for rank in (0, 1)]
    turn = [p.Want(True), p.Confirm(4, 1), p.Take(1), p.Settle(5, 1, "ack")]
    script = [p.Attach(1, "s"), control.commit(["a", "b"]), 1, p.Consume(3, "s", ranks[0]), 2]
    script += [p.Consume(3, "s", ranks[1]), *turn, False, p.Consume(3, "s", ranks[1], None, p.Resumed([0], 1, "same"))]
    assert check(control.run, encode([*script, 1, *turn, 2, p.Settle(6, 1, "ack")]))


def test_a_producer_that_dies_while_its_pool_is_evacuated():
    script = [p.Attach(1, "s"), control.commit(["a"], tail=p.InPool("pool", 0, 64))]
    script = [1, p.OfferPool(2, "pool", "cuda", "card", 4096, {}), 0, *script, 1, p.Evacuate(4), False, p.Ping(5)]
    assert check(control.run, encode(script))


@pytest.mark.parametrize("target", [journal, checkpoint], ids=["journal", "checkpoint"])
@pytest.mark.parametrize(
    ("record", "path", "value"),
    [
        ("Units", (0, 0), -1),
        ("Units", (0, 0), 1 << 40),
        ("Units", (0, 1), "-1"),
        ("Units", (0, 2, 1), (1 << 63) - 1),
        ("Samples", (0, 2, 1), 4096),
        ("Samples", (0, 5), ["1"]),
    ],
    ids=["negative-rows", "endless-rows", "no-such-field", "beyond-any-file", "no-such-row", "half-a-pair"],
)
def test_an_image_that_cannot_be_true(refused, target, record, path, value):
    number = next(index for index, each in enumerate(decode(next(target.seeds()))) if each[0] == record)
    refused(target, edited(target, 0, (number, 2, *path), value))


@pytest.mark.parametrize("which", [0, 1], ids=["backwards", "endless"])
def test_chunks_with_impossible_bounds(refused, which):
    records = decode(next(journal.seeds()))
    [(number, row)] = [
        (number, row)
        for number, record in enumerate(records)
        if record[0] == "Samples"
        for row, sample in enumerate(record[2])
        if sample[0] == "growing"
    ]
    refused(journal, edited(journal, 0, (number, 2, row, 7, "x", 2, which), (1 << 64) - 1))


def test_a_unit_that_claims_to_be_far_longer_than_its_segment(refused):
    number = next(index for index, each in enumerate(decode(next(checkpoint.seeds()))) if each[0] == "Units")
    refused(checkpoint, edited(checkpoint, 0, (number, 2, 0, 2, 2), 1 << 50))


def test_a_put_that_claims_to_have_saved_more_bytes_than_can_be_counted(refused):
    records = decode(next(journal.seeds()))
    number = next(index for index, each in enumerate(records) if each[0] == "Put")
    refused(journal, edited(journal, 0, (number, 1 + Put.__struct_fields__.index("saved_bytes")), (1 << 64) - 1))
