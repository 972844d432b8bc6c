"""The short way for commits that create samples, alone or combined, ends where the general way does."""

from array import array
from random import Random

import pytest

from streamq.engine.catalog import inputs, receipts, records
from streamq.engine.catalog.effects import Deliver
from streamq.engine.catalog.journal.replay import Replay
from streamq.engine.catalog.stream import Stream
from streamq.engine.catalog.unit import Unit
from streamq.errors import StreamqError
from streamq.protocol import messages as p
from streamq.units.format import Column, Kind, layout_of
from streamq.units.place import Place
from tests.catalog.driver import CALL, STREAM, Driver
from tests.catalog.model import image_of

LAYOUTS = [layout_of((Column("x", Kind.RAGGED, dtype),)).encoded for dtype in ("int64", "int8")]
FLAWS = [
    {"keys": ["twice", "twice"], "tags": None, "versions": None, "lengths": bytes(16)},
    {"layout": LAYOUTS[1]},
    {"lengths": b""},
    {"tags": []},
    {"create": False},
    {"stream_id": "another"},
    {"writer": ("fenced", 0)},
    {"describe": True},
]


def commit_of(chance, number, flaws=FLAWS):
    """Some keys are known or freed, which depends on the order. So each peer has keys of its own."""
    peer = 10 + chance.randrange(8)
    keys = [f"{peer}-{key}" for key in chance.sample(range(60), chance.choice([1, 1, 3]))]
    tags, versions = chance.choice([None, [{"n": number}] * len(keys)]), chance.choice([None, [number] * len(keys)])
    commit = p.Commit(CALL, STREAM, 0, 64, LAYOUTS[0], keys, tags, versions, True, writer=(f"w{peer}", 0))
    commit.lengths = array("q", [number] * len(keys)).tobytes()
    for name, value in chance.choice(flaws).items() if number and chance.random() < 0.2 else ():
        setattr(commit, name, value)
    return peer, commit, Unit(number, len(commit.keys), 64, place=Place(number, 0, 64, 0))


def write(driver, peer, commit, unit):
    try:
        driver.ask(inputs.Write(CALL, commit, unit), peer)
    except StreamqError as error:
        return error.code
    return None


def outcome(seed, order=None):
    """With no `order` the commits are combined. Returns the order in which they were then applied, too."""
    chance, driver, answers, applied = Random(seed), Driver(["default"]), {}, []
    driver.ask(inputs.Fence("fenced", CALL + 1))
    driver.ask(p.ListTags(CALL, STREAM, None, None, False))
    driver.ask(inputs.Wake())
    seat, numbers = driver.join(fields=["x"], batch_size=8, prefetch=99), iter(range(999))
    for turn in range(12):
        puts = [commit_of(chance, next(numbers)) for _ in range(10)]
        if order is None:
            driver.ask(request := inputs.Create(STREAM, *zip(*puts, strict=True)))
            taken = [index for index in range(len(puts)) if index not in request.left]
            answers |= {puts[index][2].id: None for index in taken}
            applied.append([*taken, *request.left])
            for peer, _, _ in puts:
                assert (own := [index for index in applied[-1] if puts[index][0] == peer]) == sorted(own)
        for index in request.left if order is None else order[turn]:
            answers[puts[index][2].id] = write(driver, *puts[index])
        for lease in list(seat.leases) if turn % 3 == 0 else ():
            seat.take(lease)
            seat.settle(lease, "ack")
        if turn == 10:
            driver.ask(p.Finish(CALL, STREAM))
        driver.catalog.validate()
    table, batches = driver.stream.table, [e.read.plan.keys for e in driver.effects if isinstance(e, Deliver)]
    authors = {key: sample.author.writer for key, sample in table.samples.items()}
    facts = table.tag_log.cursor, table.newest_version, table.claims.created, driver.catalog.receipts.of
    return applied, (answers, batches, authors, facts, driver.stream.stats(), image_of(driver.stream))


@pytest.mark.parametrize("seed", range(8))
def test_combined_commits_end_as_they_would_one_by_one(seed, monkeypatch):
    order, combined = outcome(seed)
    assert any(turn != sorted(turn) for turn in order) and len(set(combined[0].values())) >= 5
    assert outcome(seed, order)[1] == combined
    monkeypatch.setattr(Stream, "create", lambda *_: [])
    assert outcome(seed, order)[1] == combined


@pytest.mark.parametrize(("options", "left"), [({}, []), ({"durable": True}, [0]), ({"replicas": 2}, [0])])
def test_a_commit_that_needs_a_copy_first_is_left_alone(options, left):
    driver, chance = Driver(), Random(0)
    write(driver, *commit_of(chance, 0))
    driver.ask(p.Attach(CALL, STREAM, **options))
    driver.ask(request := inputs.Create(STREAM, *zip(commit_of(chance, 1, [{}]), strict=True)))
    assert request.left == left


def test_connected_writers_do_not_push_out_each_others_receipts(monkeypatch):
    monkeypatch.setattr(receipts, "_WRITERS_REMEMBERED", 2)

    def note(book, *writers):
        for writer in writers:
            book.note(p.Commit(7, STREAM, 0, 64, b"", [], None, None, True, writer=(writer, 0)))
        return "".join(book.of)

    (before := receipts.Receipts()).expect(4)
    assert note(before, *"abcdefb") == "acdefb" and note(before, "g") == "cdefbg"
    journal = [records.Receipts(before.of), records.Receipts({"c": [8]})]
    (after := receipts.Receipts()).load(Replay(journal, "", 0.0).receipts)
    assert note(after, *"hij") == "efbgchij"
