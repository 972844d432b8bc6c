"""The example of the native API in veRL's rollout loop. It runs in this process, which has imported veRL already."""

import re
import runpy
import sys

import pytest

from tests.support import ROOT


@pytest.mark.thorough
def test_the_policy_learns_from_whole_groups(ray, capsys, monkeypatch):
    example = str(ROOT / "examples/verl_async_rollout.py")
    monkeypatch.setattr(sys, "argv", [example, "--workers", "1"])
    runpy.run_path(example, run_name="__main__")
    steps = re.findall(r"step (\d+): 2 groups, mean reward ([\d.]+)", capsys.readouterr().out)
    assert [int(step) for step, _ in steps] == list(range(1, 21))
    assert float(steps[0][1]) < 0.5 and max(float(reward) for _, reward in steps[-5:]) > 0.65
