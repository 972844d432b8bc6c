"""`streamq run`, as far as it goes without Ray. tests/verl has the rest."""

import os
import sys
import venv

import pytest

import streamq
from streamq.compat import settings, switch
from tests.support import ROOT, python

PROGRAM = """
import os, sys, pytest, transfer_queue as tq
from transfer_queue.metadata import BatchMeta
from streamq.compat import transfer_queue
assert tq is transfer_queue and BatchMeta is tq.BatchMeta
with pytest.raises(ImportError, match="length_field"):
    from transfer_queue import SeqlenBalancedSampler
from transfer_queue.dataloader.streaming_dataset import StreamingDataset, chunk_batch_fn
assert StreamingDataset is tq.StreamingDataset
with pytest.raises(ImportError, match="storage_backend"):
    import transfer_queue.utils.zmq_utils
from transfer_queue.sampler.grpo_group_n_sampler import GRPOGroupNSampler
from transfer_queue.utils.common import get_env_bool
from transfer_queue.utils.logging_utils import get_logger
assert GRPOGroupNSampler is tq.GRPOGroupNSampler and get_logger("a").name == "a" and get_env_bool("UNSET", True)
import importlib.resources, yaml
tq.init(yaml.safe_load((importlib.resources.files("transfer_queue") / "config.yaml").read_text()))
tq.get_client().close()
assert tq.kv_list() == {} and not hasattr(tq, "SeqlenBalancedSampler")
tq.close()
from streamq.compat import switch
assert os.environ["RAY_RUNTIME_ENV_HOOK"] == "streamq.compat.switch.add_to_runtime_env"
assert os.environ[switch.next_hook("RAY_RUNTIME_ENV_HOOK")] == "scripts.own"
print(sys.argv[1:])
sys.exit(7)
"""


@pytest.fixture
def installed(tmp_path):
    """An environment that has another `transfer_queue`."""
    (tmp_path / "transfer_queue.py").write_text("")
    return {"PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}"}


def test_the_command_gets_the_drop_in_its_arguments_and_its_exit_code(installed):
    script = ["env", "RAY_RUNTIME_ENV_HOOK=scripts.own", sys.executable]  # which must not undo the switch
    done = python("-m", "streamq", "run", "--", *script, "-c", PROGRAM, "--help", "a b", env=installed)
    assert (done.returncode, done.stdout) == (7, "['--help', 'a b']\n"), done.stderr
    assert [line for line in done.stderr.splitlines() if "streamq" in line] == [done.stderr.splitlines()[0]]


def test_a_process_that_has_transfer_queue_itself_cannot_be_switched(installed):
    program = "import transfer_queue; from streamq.compat import switch; switch.add_to_runtime_env(None)"
    assert "half on each" in python("-c", program, env=installed).stderr


def test_a_script_that_turns_to_ray_client_is_refused(monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "ray://head:10001")
    with pytest.raises(streamq.UsageError, match="through a ray:// address"):
        switch.activate()


def test_a_script_that_turns_on_rays_uv_hook_is_refused(monkeypatch):
    monkeypatch.setenv("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "1")
    with pytest.raises(streamq.UsageError, match="py_executable"):
        switch.activate()


def test_a_python_that_lacks_streamq_stops_with_the_remedy(tmp_path):
    """As the one of `uv run` does. The program catches ImportError, as veRL does."""
    venv.create(tmp_path)
    other, program = tmp_path / "bin/python", "try: import transfer_queue\nexcept ImportError: pass"
    done = python(
        "-m", "streamq", "run", "--", "env", "-C", "/", other, "-c", program, env={"PYTHONPATH": ""}, cwd=ROOT
    )
    assert done.returncode == 1 and f"uv pip install --python {other}" in done.stderr


@pytest.mark.parametrize(
    ("command", "code", "message"),
    [
        (["no-such-program"], 127, "cannot run"),
        (["python", "train.py", "ray://head:10001"], 1, "through a ray:// address"),
        ([], 2, "COMMAND"),
    ],
)
def test_a_command_that_cannot_be_switched_is_refused(command, code, message):
    done = python("-m", "streamq", "run", *command)
    assert done.returncode == code and message in done.stderr


def test_a_jobs_own_hooks_and_variables_are_kept(monkeypatch):
    monkeypatch.setattr(switch, "activate", lambda: None)
    monkeypatch.setenv(settings.IN_WORKER, "")  # so that it is unset afterwards
    inherited = {"RAY_RUNTIME_ENV_HOOK": f"{__name__}.their_hook"}
    for name, value in {**switch.environment(["python"], inherited, False), "STREAMQ_TOKEN": "secret"}.items():
        monkeypatch.setenv(name, value)
    changed = switch.add_to_runtime_env(
        {"env_vars": {"A": "1"}, "worker_process_setup_hook": f"{__name__}.their_setup"}
    )
    assert changed["pip"] == [] and changed["env_vars"]["A"] == "1" and "secret" not in str(changed)
    for name, value in changed["env_vars"].items():
        monkeypatch.setenv(name, value)
    for set_up in (switch.set_up_worker, switch.add_to_runtime_env({switch._SETUP: their_setup})[switch._SETUP]):
        with pytest.raises(InterruptedError):
            set_up()


@pytest.mark.parametrize(("variable", "value"), [("STREAMQ_TOKEN_FILE", "token"), ("STREAMQ_CONFIG", "site.toml")])
def test_the_token_file_of_an_engine_at_an_address_reaches_the_job(monkeypatch, tmp_path, variable, value):
    (path := tmp_path / "token").write_text("secret")
    (tmp_path / "site.toml").write_text('token_file = "token"')
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(variable, value)
    assert settings.variables() == {}  # the job's own engine hands its token over, and other nodes may lack the file
    in_config = settings.read_settings({"backend": {"StreamQ": {"address": "tcp://head:7700"}}})
    assert in_config.client == {"token_file": str(path)}
    assert settings.read_settings({"backend": {"StreamQ": {"token": "own"}}}).client == {"token": "own"}
    monkeypatch.setenv("STREAMQ_ADDRESS", "tcp://head:7700")
    assert settings.variables() == {"STREAMQ_ADDRESS": "tcp://head:7700", "STREAMQ_TOKEN_FILE": str(path)}


def their_hook(runtime_env):
    return {**runtime_env, "pip": []}


def their_setup():
    raise InterruptedError
