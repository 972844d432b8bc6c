"""Some seeds, and proof that they notice when a rule is taken away."""

from collections import Counter

import pytest

from streamq.engine.catalog import pacing
from streamq.engine.catalog.samples import appends
from tests.simulation.job import Hang, Job
from tests.support import ROOT, python
from tests.support.manual import block

SEEDS = [*range(300), 17349]  # the last found a fault


def test_steps_keep_coming_and_are_right():
    totals = Counter()
    for seed in SEEDS:
        print("seed", seed)
        totals += Job(seed).run()
    wanted = {"restores", "engine restarts", "kills", "filters", "abandoned", "episodes resumed", "appends refused"}
    assert wanted <= totals.keys()


@pytest.mark.parametrize(
    ("owner", "name", "without", "error"),
    [
        (pacing, "may_feed", lambda *_: False, Hang),
        (pacing, "abandoned", lambda _: {}, Hang),
        (pacing.Silence, "tick", lambda *_: None, Hang),
        (appends, "_fault_of_chunk", lambda *_: None, ValueError),
    ],
    ids=["starved stages", "abandoned samples", "silence", "attempts"],
)
def test_a_job_fails_without_the_rule_for(monkeypatch, owner, name, without, error):
    monkeypatch.setattr(owner, name, without)
    with pytest.raises(error):
        for seed in SEEDS:
            Job(seed).run()


def test_the_manuals_command_runs():
    command = block("testing.md", "tests.simulation").code.replace("100000", "3").split()
    done = python(*command[1:], cwd=ROOT)
    assert done.returncode == 0 and "3 seeds from 0, 0 failed" in done.stdout
