"""The command itself, on real hosts."""

import json
import subprocess
import sys

from tests import support
from tests.support.hosts import network


def soak(out, *flags):
    with network(1):  # skips where there can be no hosts
        pass
    command = [sys.executable, "-m", "soak", f"--out={out}", "--rate=300", *flags]
    done = subprocess.run(command, cwd=support.ROOT, capture_output=True, text=True)
    print(done.stdout, done.stderr, *(f"--- {log.name}\n{log.read_text()[-2000:]}" for log in out.glob("*.log")))
    return done.returncode, json.loads((out / "summary.json").read_text())


def test_a_minute_of_faults_breaks_no_promise(tmp_path):
    status, summary = soak(tmp_path, "--seed=1", "--minutes=1", "--faults-per-minute=30")
    assert (status, summary["violations"]) == (0, [])
    assert summary["faults"] and summary["processes"] and summary["spilled_bytes"]
    for totals in summary["streams"].values():
        assert totals["delivered"]
        assert totals["put"] == totals["delivered"] + totals["reported_lost"] + totals["wiped_with_catalog"]


def test_a_planted_loss_and_a_planted_wrong_byte_are_caught(tmp_path):
    status, summary = soak(tmp_path, "--minutes=0.01", "--faults-per-minute=0", "--plant=loss", "--plant=byte")
    found = {(violation["kind"], violation["detail"].partition(":")[0]) for violation in summary["violations"]}
    tasks = [f"task {task} of stream plain" for task in ("score", "train", "audit")]
    assert status == 1
    assert found == {(kind, task) for kind in ("unreported loss", "wrong byte") for task in tasks}
