import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import psutil
import pytest
from click.testing import CliRunner

from streamq.cli import main
from streamq.cli.demo.roles import BATCH_SIZE, ROLES, _verdict
from tests import support
from tests.support.manual import block


def test_the_reward_rises():
    shown = block("examples.md", "$ streamq demo").code
    output = support.python("-m", *shown.split()[1:3], "--steps", 100, check=True).stdout
    first, last = map(float, re.search(r"reward rose from (\d\.\d+) to (\d\.\d+)", output).groups())
    assert first < 0.1
    assert last > 0.8
    assert f"'rollouts': {2 * 100 * BATCH_SIZE:,} sample writes" in output  # a rollout and a reward each


@pytest.mark.parametrize("rewards", [[0.04], [0.038, 0.043], [0.03, 0.05], [0.5, 0.2]])
def test_chance_or_a_fall_is_not_called_a_rise(rewards):
    assert "rose" not in _verdict(rewards)


def test_no_steps_is_refused():
    refused = CliRunner().invoke(main, ["demo", "--steps", "0"])
    assert refused.exit_code == 2 and "--steps" in refused.output


@contextmanager
def endless_demo():
    """A demo past its first step, and its roles' pids. On exit, checks that all its processes have ended."""
    command = [sys.executable, "-m", "streamq", "demo", "--steps", "1000000"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, start_new_session=True
    ) as process:
        try:
            output = ""
            while not (line := process.stdout.readline()).startswith("step"):
                assert line, process.stderr.read()
                output += line
            children = psutil.Process(process.pid).children(recursive=True)
            assert len(children) > len(ROLES)
            yield process, {name: int(pid) for name, pid in re.findall(r"(\S+) \(pid (\d+)\)", output)}
            for child in children:
                with suppress(psutil.NoSuchProcess):
                    while child.status() != psutil.STATUS_ZOMBIE:
                        psutil.wait_procs([child], timeout=0.05)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def test_ctrl_c_ends_every_process_quietly():
    with endless_demo() as (process, _):
        os.killpg(process.pid, signal.SIGINT)
        assert process.communicate()[1].strip() == "Aborted!"


def test_a_killed_process_ends_the_run_with_the_cause():
    with endless_demo() as (process, pids):
        os.kill(pids["reward"], signal.SIGKILL)
        assert "the reward process was killed by signal 9" in process.communicate()[1]
        assert process.returncode == 1
