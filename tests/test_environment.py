"""What a user meets on a new machine: the doctor's verdict, and install steps that leave torch alone."""

import re
import shlex
import zipfile
from importlib.metadata import version

import pytest

from streamq.config.sources import tomllib
from streamq.devices.vendors import VENDORS
from tests.support import ROOT, python

_DIES = "import sys, os\nif 'streamq-engine' in sys.argv: os._exit(3)"
_LIMITED = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))"
_GARBLES = """
import torch
torch.equal = lambda *_: False
"""


def doctor(tmp_path, hook, **env):
    """`hook` runs first in the doctor's process and in its engine's."""
    (tmp_path / "sitecustomize.py").write_text(hook)
    return python("-m", "streamq", "doctor", env={"PYTHONPATH": f"{tmp_path}:{ROOT}", **env})


def test_the_doctor_moves_samples_with_no_memfd_in_python_and_leaves_the_sites_files_alone(tmp_path):
    like_conda = "import os\nfor name in dir(os):\n  if name.startswith(('memfd_', 'MFD_')): delattr(os, name)"
    done = doctor(tmp_path, like_conda, STREAMQ_MEMORY="3MiB", STREAMQ_DATA_DIR=str(tmp_path / "data"))
    assert done.returncode == 0 and "starts with memory=3.0 MiB" in done.stdout, done.stderr
    assert not (tmp_path / "data").exists()


@pytest.mark.parametrize(
    ("hook", "why"),
    [(_DIES, "exited while starting"), (_LIMITED, "raise `ulimit -f`"), (_GARBLES, "WRONG BYTES")],
    ids=["dies", "limited", "garbles"],
)
def test_the_doctor_calls_nothing_usable_if_no_sample_gets_through(tmp_path, hook, why):
    done = doctor(tmp_path, hook)
    assert done.returncode == 1 and re.search(f"does not work here.*{why}", done.stderr), done.stderr
    assert "usable" not in done.stdout and "Traceback" not in done.stderr


def wheel(folder, name, release, *needs):
    with zipfile.ZipFile(folder / f"{name}-{release}-py3-none-any.whl", "w") as archive:
        head = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {release}"]
        info = f"{name}-{release}.dist-info"
        archive.writestr(f"{info}/METADATA", "\n".join([*head, *(f"Requires-Dist: {need}" for need in needs)]))
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")


def test_installing_for_ascend_keeps_the_users_torch(tmp_path):
    """pip resolves against wheels that pin torch as torch-npu's do, the newest for a torch that is not this one."""
    release = version("torch").partition("+")[0]
    wheel(tmp_path, "torch", "99.0.0")
    wheel(tmp_path, "torch_npu", "99.0.0", "torch==99.0.0")
    wheel(tmp_path, "torch_npu", f"{release}.post4", f"torch=={release}")

    def installed_by(*wanted):
        options = "--dry-run", "--no-index", "--find-links", tmp_path
        done = python("-m", "pip", "--isolated", "install", *options, *wanted, env={"PIP_CONFIG_FILE": "/dev/null"})
        assert done.returncode == 0, done.stderr
        return "".join(re.findall("Would install (.*)", done.stdout)).replace("_", "-").split()

    assert "torch-99.0.0" in installed_by("torch-npu")
    extra = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]["npu"]
    assert installed_by("torch", *extra) == []
    remedy = shlex.split(re.search("`pip install (.*)`", VENDORS["npu"].remedy)[1])
    assert installed_by(*remedy) == [f"torch-npu-{release}.post4"]
