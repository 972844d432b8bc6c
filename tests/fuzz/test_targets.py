"""Each target over its seeds, and over a few fixed mutations of them. It needs no atheris."""

import importlib
import logging
from random import Random

import pytest

import streamq
from fuzz.judging import check, refusable
from fuzz.mutating import mutate
from fuzz.targets import TARGETS

MUTATIONS = 60


@pytest.mark.parametrize("name", TARGETS)
def test_seeds_are_accepted_and_mutations_cause_no_fault(name):
    target, chance = importlib.import_module(f"fuzz.targets.{name}"), Random(0)
    seeds = list(target.seeds())
    assert [number for number, seed in enumerate(seeds) if not check(target.run, seed)] == []
    verdicts = {check(target.run, mutate(chance.choice(seeds), chance)) for _ in range(MUTATIONS)}
    assert verdicts == {True, False}


def test_an_error_that_is_only_logged_is_a_fault():
    with pytest.raises(KeyError):
        check(lambda _: logging.getLogger("streamq.engine").error("failed", exc_info=KeyError()), b"")


def test_a_failed_allocation_is_a_fault_even_behind_a_typed_error():
    with pytest.raises(MemoryError), refusable():
        try:
            raise MemoryError
        except MemoryError:
            raise streamq.ProtocolError("malformed") from None
