"""`streamq doctor` and the device examples, run as their users run them."""

import json
import os
import re

import pytest

from streamq.devices import list_devices
from tests import support

EXAMPLES = support.ROOT / "examples"
NO_CARDS = {"CUDA_VISIBLE_DEVICES": "", "ASCEND_RT_VISIBLE_DEVICES": ""}
REAL = [pytest.param(None, marks=pytest.mark.device, id="real")] if list_devices() else []


def run(*args, vendor=None, folders=(), env=None, **switches):
    site = [support.ROOT / "tests/standin/site"] if vendor else []
    path = os.pathsep.join(map(str, [*site, *folders, support.ROOT, os.environ.get("PYTHONPATH", support.ROOT)]))
    standin = json.dumps({"vendor": vendor, **switches})
    done = support.python(*args, env={"PYTHONPATH": path, "STANDIN": standin, **(env or {})})
    assert "Traceback" not in done.stderr and "rules were broken" not in done.stderr, done.stderr
    return done


def install(folder, *entries):
    (info := folder / "plugin-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: plugin\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("\n".join(["[streamq.paths]", *entries]))
    return folder


def outcomes(output):
    return re.findall(r"^  (\S+?),? .*: (ok|FAILED)", output, re.MULTILINE)


@pytest.mark.parametrize("vendor", ["npu", *REAL])
def test_doctor_verifies_every_path(vendor):
    done = run("-m", "streamq", "doctor", "--verify", vendor=vendor)
    assert done.returncode == 0, done.stdout
    paths = {"shm", "h2d", "d2h", "demotion", "ipc", *(["collective"] if vendor or list_devices()[1:] else [])}
    assert set(outcomes(done.stdout)) == {(path, "ok") for path in paths}
    assert "huge pages" in done.stdout and "locked memory" in done.stdout


def test_doctor_gives_the_remedy_for_each_gap_of_an_old_machine():
    done = run("-m", "streamq", "doctor", "--verify", "--device", "npu:1", vendor="npu", kernel="5.10.0", ipc=False)
    assert re.search(r"through pinned staging only.*\n +remedy: use Linux 5.11", done.stdout)
    assert re.search(r"ipc +not usable.*\n +remedy: use HDK", done.stdout)
    assert [path for path, outcome in outcomes(done.stdout) if outcome == "FAILED"] == ["ipc"]
    assert done.returncode == 1 and "npu:1 of another process to npu:1: FAILED, it fell back to h2d" in done.stdout


def test_doctor_with_no_card_checks_plug_ins_and_notices_wrong_bytes(tmp_path):
    (tmp_path / "idle.py").write_text(
        "from streamq.paths import Offer\nclass Idle:\n  offer = lambda *_: Offer(0, '')\n  move = lambda *_: None\n"
    )
    install(tmp_path, "idle = idle:Idle", "broken = absent:Driver", "striped = streamq_striped:StripedPath")
    done = run("-m", "streamq", "doctor", "--verify", folders=[tmp_path, EXAMPLES / "custom_path"], env=NO_CARDS)
    assert re.search(r"npu +none.*\n +remedy: .*install CANN", done.stdout) and "need a device" in done.stdout
    assert re.search(r"broken .*cannot be loaded.*\n +remedy: repair or uninstall", done.stdout)
    assert sorted(outcomes(done.stdout)) == [("idle", "FAILED"), ("shm", "ok"), ("striped", "ok")]
    assert done.returncode == 1 and "WRONG BYTES" in done.stdout


def test_the_example_driver_takes_large_batches_only(tmp_path):
    project = (EXAMPLES / "custom_path/pyproject.toml").read_text()
    entry = re.search(r'entry-points."streamq.paths"]\n(.*)', project)[1].replace('"', "")
    done = run("-m", "streamq_striped", folders=[install(tmp_path, entry), EXAMPLES / "custom_path"])
    assert re.findall(r"(\w+): (\w+)", done.stdout) == [("small", "shm"), ("large", "striped")]


@pytest.mark.parametrize("vendor", ["npu", *REAL])
def test_weights_reach_several_workers_with_no_host_copy(vendor):
    workers = ["--workers", "npu:1", "npu:0"] if vendor else []
    done = run(EXAMPLES / "weights_p2p.py", "--width", 128, *workers, vendor=vendor)
    assert done.returncode == 0, done.stderr
    assert {(version, path) for version, path in re.findall(r"version (\d).* by (\w+)", done.stdout)} == {
        (version, "ipc") for version in "012"
    }
    assert done.stdout.count("worker-0") == 3 and "\n0 bytes were demoted" in done.stdout
