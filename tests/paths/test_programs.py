"""`streamq doctor` and the device examples, run as their users run them."""

import json
import os
import re
import runpy

import pytest
import torch

from streamq.devices import list_devices, open_device
from streamq.devices.collective import obstacle
from streamq.paths import Route
from tests import standin, support
from tests.support.processes import PYTHONPATH

EXAMPLES = support.ROOT / "examples"
NO_CARDS = {"CUDA_VISIBLE_DEVICES": "", "ASCEND_RT_VISIBLE_DEVICES": ""}
REAL = [pytest.param(None, marks=pytest.mark.device, id="real")] if list_devices() else []


def run(*args, vendor=None, folders=(), env=None, **switches):
    site = [support.ROOT / "tests/standin/site"] if vendor else []
    path = os.pathsep.join(map(str, [*site, *folders, PYTHONPATH]))
    cards = json.dumps({"vendor": vendor, **switches})
    done = support.python(*args, env={"PYTHONPATH": path, "STANDIN": cards, **(env or {})})
    assert "Traceback" not in done.stderr and "rules were broken" not in done.stderr, done.stderr
    return done


def install(folder, *entries):
    (info := folder / "plugin-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: plugin\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("\n".join(["[streamq.paths]", *entries]))
    return folder


def outcomes(output):
    return re.findall(r"^  (\S+?),? .*: (ok|FAILED)", output, re.MULTILINE)


def verify(folder, *args, env=(), **options):
    env = {"XDG_CACHE_HOME": str(folder), **dict(env)}
    done = run("-m", "streamq", "doctor", "--verify", "--report", folder / "report", *args, env=env, **options)
    assert done.stdout.startswith((folder / "report").read_text()), done.stderr
    return done


@pytest.mark.parametrize("vendor", ["npu", *REAL])
def test_doctor_verifies_every_path(vendor, tmp_path, monkeypatch):
    hixl = ["--fabric", "ascend"] if vendor else []
    theirs = {"ASCEND_BUFFER_POOL": "0:0", "ASCEND_USE_ASYNC_TRANSFER": "1"}  # as for vLLM's use of Mooncake
    folders = [support.ROOT / "tests/standin/hixl"]
    done = verify(
        tmp_path, *hixl, vendor=vendor, folders=folders, env={"HIXL_STANDIN": str(tmp_path), **theirs}, verified=False
    )
    assert done.returncode == 0, done.stdout
    paths = {"shm", "h2d", "d2h", "demotion", "ipc", *(["collective"] if vendor or list_devices()[1:] else [])}
    paths |= {"nested", "speed", *(["format", "failure", "fabric"] if vendor else [])}
    assert set(outcomes(done.stdout)) >= {(path, "ok") for path in paths}
    assert "huge pages" in done.stdout and "locked memory" in done.stdout and "for a pinned copy" in done.stdout
    if vendor:
        for words in ("CANN 9.9", "the put behind it was refused", "from the arena", "from a producer's HBM"):
            assert words in done.stdout
        with standin.install("npu", verified=False):
            monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
            assert "off until" in done.stdout and obstacle(open_device("npu:0")) is None
            monkeypatch.setattr("torch_npu.__version__", "3.0")
            assert "off until" in obstacle(open_device("npu:0"))


@pytest.mark.thorough
def test_doctor_gives_the_remedy_for_each_gap_of_an_old_machine(tmp_path):
    done = verify(tmp_path, "--device", "npu:1", vendor="npu", kernel="5.10.0", ipc=False)
    assert re.search(r"through pinned staging only.*\n +remedy: use Linux 5.11", done.stdout)
    assert re.search(r"ipc +not usable.*\n +remedy: use HDK", done.stdout)
    assert [path for path, outcome in outcomes(done.stdout) if outcome == "FAILED"] == ["ipc"]
    assert done.returncode == 1 and "npu:1 of another process to npu:1: FAILED, it fell back to h2d" in done.stdout


PLUG_INS = """
import os
from streamq.paths import Offer
class Idle:
    offer = lambda *_: Offer(0, "")
    move = lambda *_: None
class Crashing(Idle):
    move = lambda *_: os._exit(1)
class Mute(Idle):
    offer = lambda *_: None
"""


def test_doctor_with_no_card_checks_plug_ins_and_notices_wrong_bytes_and_crashes(tmp_path):
    (tmp_path / "bad.py").write_text(PLUG_INS)
    entries = "idle = bad:Idle", "crashing = bad:Crashing", "broken = absent:Driver", "mute = bad:Mute"
    install(tmp_path, *entries, "striped = streamq_striped:StripedPath")
    done = verify(tmp_path, folders=[tmp_path, EXAMPLES / "custom_path"], env=NO_CARDS)
    assert re.search(r"npu +none.*\n +remedy: .*install CANN", done.stdout) and "need a device" in done.stdout
    assert re.search(r"broken .*cannot be loaded.*\n +remedy: repair or uninstall", done.stdout)
    assert re.search(r"broken +not checked.*\n(.*\n)* +mute +not checked.*its offer failed", done.stdout)
    assert dict(outcomes(done.stdout)) == {"idle": "FAILED", "crashing": "FAILED", "shm": "ok", "striped": "ok"}
    assert done.returncode == 1 and "WRONG BYTES" in done.stdout and "its process died" in done.stdout


@pytest.mark.thorough
def test_a_check_that_outlasts_its_deadline_fails(tmp_path):
    done = verify(tmp_path, "--deadline", "1e-9", env=NO_CARDS)
    assert done.returncode == 1 and "FAILED, it did not end within" in done.stdout


def test_the_example_driver_takes_large_batches_only(tmp_path):
    project = (EXAMPLES / "custom_path/pyproject.toml").read_text()
    entry = re.search(r'entry-points."streamq.paths"]\n(.*)', project)[1].replace('"', "")
    done = run("-m", "streamq_striped", folders=[install(tmp_path, entry), EXAMPLES / "custom_path"])
    assert re.findall(r"(\w+): (\w+)", done.stdout) == [("small", "shm"), ("large", "striped")]
    driver = runpy.run_path(str(EXAMPLES / "custom_path/streamq_striped.py"))["StripedPath"]()
    assert driver.offer(Route("dram", torch.device("cpu"), 1 << 30, "network")).cost_s is None


@pytest.mark.parametrize("vendor", ["npu", *REAL])
@pytest.mark.thorough
def test_weights_reach_several_workers_with_no_host_copy(vendor):
    workers = ["--workers", "npu:1", "npu:0"] if vendor else []
    done = run(EXAMPLES / "weights_p2p.py", "--width", 128, *workers, vendor=vendor)
    assert done.returncode == 0, done.stderr
    assert {(version, path) for version, path in re.findall(r"version (\d).* by (\w+)", done.stdout)} == {
        (version, "ipc") for version in "012"
    }
    assert done.stdout.count("worker-0") == 3 and "\n0 bytes were demoted" in done.stdout
