"""`streamq run` on a Ray cluster that was running before it, and knows nothing of streamq."""

import os
import shutil
import site
import subprocess
import sys
import venv

import pytest

from streamq.compat import switch, transfer_queue
from streamq.errors import UsageError
from tests.support import python

JOB = """
import sys, ray, transfer_queue as tq

def put():
    import transfer_queue
    transfer_queue.kv_put("key", "train", tag={"by": transfer_queue.__name__, "in": sys.prefix})

ray.init(log_to_driver=False, runtime_env={"py_executable": sys.argv[1]})
tq.init({"backend": {"StreamQ": {"memory": "16MiB"}}})
ray.get(ray.remote(put).remote())
tag = tq.kv_list()["train"]["key"]
print(tag["by"], tag["in"])
tq.close()
"""


@pytest.fixture
def uv_run(tmp_path):
    """`uv run` in a project whose environment has this one's packages."""
    uv = shutil.which("uv", path=f"{sys.prefix}/bin:{os.environ['PATH']}")
    (tmp_path / "pyproject.toml").write_text('[project]\nname = "job"\nversion = "1"\nrequires-python = ">=3.10"\n')
    venv.create(tmp_path / ".venv", symlinks=True)
    [packages] = tmp_path.glob(".venv/lib/*/site-packages")
    (packages / "outer.pth").write_text(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")
    options = ["--offline", "--no-cache", "--project", str(tmp_path)]
    subprocess.run([uv, "lock", *options], check=True)
    return [uv, "run", "--frozen", *options]


def served_by():
    import transfer_queue

    return transfer_queue.__name__


def test_a_job_under_uv_run_is_switched_and_another_job_is_not(cluster, ray, uv_run, tmp_path):
    """As in veRL's scripts, `uv run` starts the driver and each worker."""
    done = python("-m", "streamq", "run", "--", *uv_run, "python", "-c", JOB, " ".join(uv_run), env=cluster)
    assert done.stdout.splitlines()[-1:] == [f"{switch.DROP_IN} {tmp_path / '.venv'}"], done.stderr
    assert ray.get(ray.remote(served_by).remote()) == "transfer_queue"


def test_a_switched_driver_of_a_job_that_is_not_switched_cannot_start(ray, monkeypatch):
    monkeypatch.setattr(switch, "is_active", lambda: True)
    with pytest.raises(UsageError, match="started without the switch"):
        transfer_queue.init()
