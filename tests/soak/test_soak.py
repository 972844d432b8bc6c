"""The command itself, on real hosts."""

import json
import subprocess
import sys

import pytest

from tests import support
from tests.support.hosts import network


def soak(out, *flags):
    with network(1):  # skips where there can be no hosts
        pass
    command = [sys.executable, "-m", "soak", f"--out={out}", "--rate=300", *flags]
    done = subprocess.run(command, cwd=support.ROOT, capture_output=True, text=True)
    print(done.stdout, done.stderr, *(f"--- {log.name}\n{log.read_text()[-2000:]}" for log in out.glob("*.log")))
    return done.returncode, json.loads((out / "summary.json").read_text())


@pytest.mark.thorough
def test_a_minute_of_faults_breaks_no_promise(tmp_path):
    status, summary = soak(tmp_path, "--seed=2336", "--minutes=1", "--faults-per-minute=40")
    assert (status, summary["violations"]) == (0, [])
    assert summary["faults"] and summary["processes"] and summary["spilled_bytes"]
    for totals in summary["streams"].values():
        assert totals["delivered"]
        assert totals["put"] == totals["delivered"] + totals["reported_lost"] + totals["wiped_with_catalog"]
    counts, drops = summary["job"]["counts"], summary["job"]["drops"]
    assert {"steps", "checkpoints", "resumes_by_restore", "resumes_on_other_ranks"} <= {n for n in counts if counts[n]}
    assert all(counts[f"{what}_episodes"] for what in ("abandoned", "resumed", "restarted")) and drops["filtered"]


def test_a_planted_loss_wrong_byte_and_splice_are_caught(tmp_path):
    plants = [f"--plant={defect}" for defect in ("loss", "byte", "splice")]
    status, summary = soak(tmp_path, "--minutes=0.01", "--faults-per-minute=0", *plants)
    found = {(violation["kind"], violation["detail"].partition(":")[0]) for violation in summary["violations"]}
    victims = ["the job", *(f"task {task} of stream plain" for task in ("score", "train", "audit"))]
    expected = {(kind, victim) for kind in ("unreported loss", "wrong byte") for victim in victims}
    assert status == 1
    assert found == expected | {("splice", "the job")}
