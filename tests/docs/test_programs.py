"""The manual's whole programs and commands."""

import contextlib
import io
import os
import re
import shlex
import signal
import subprocess

import pytest

from streamq.cli import main
from tests import support
from tests.support.hosts import network
from tests.support.manual import block

PROGRAMS = [
    block("README.md", "async def main"),
    block("README.zh-CN.md", "async def main"),
    block("frameworks.md", "GRPOGroupNSampler"),
]
# These install, test or benchmark, or run an example that has its own test. Their scripts, extras and flags must exist.
COMMANDS = [
    block("README.md", "scripts/demo"),
    block("README.zh-CN.md", "scripts/demo"),
    block("examples.md", "[examples]"),
    block("examples.md", "examples/agentic_grpo.py"),
    block("devices.md", "examples/weights_p2p.py"),
    block("verl.md", "scripts/verl-demo"),
    block("verl.md", "examples/verl_async_rollout.py"),
    block("testing.md", "-m soak"),
    block("testing.md", "-m fuzz"),
    block("performance.md", "--workloads host"),
    block("performance.md", "bench cluster"),
    block("performance.md", "--workloads tiers"),
    block("performance.md", "--workloads verl"),
    block("performance.md", "tests.verl.benchmark"),
    block("performance.md", "tests.looking.benchmark"),
]


def _printed(_, program):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        program.start(__name__="__main__")
    return output.getvalue()


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.page)
async def test_a_program_prints_what_its_page_says(spawn, program):
    assert await spawn(_printed, program).recv() == program.output


@pytest.mark.parametrize("commands", COMMANDS, ids=lambda commands: commands.page)
def test_commands_name_what_exists(commands, capsys):
    for words in filter(None, (shlex.split(line, comments=True) for line in commands.code.splitlines())):
        if words[0] == "pip":
            assert f"\n{words[-1][2:-1]} = [" in (support.ROOT / "pyproject.toml").read_text()
        elif words[0] == "streamq":
            with pytest.raises(SystemExit, match=r"^0$"):  # the arguments before it are checked first
                main([*words[1:], "--help"])
            usage = capsys.readouterr().out
            assert all(word in usage for word in words if word.startswith("--"))
        else:
            files = [*words, *(f"{word.replace('.', '/')}{end}" for word in words for end in (".py", "/__main__.py"))]
            assert any((support.ROOT / file).is_file() for file in files if not file.startswith(".venv")), words


def test_an_engine_takes_a_file_and_a_variable():
    shell = block("operating.md", "streamq.toml").shell(stdout=subprocess.PIPE)
    assert "256.0 MiB of memory" in shell.communicate(timeout=60)[0] and shell.returncode == 0


async def test_a_cluster_starts_by_hand():
    with network(2) as (head, other), contextlib.ExitStack() as stack:
        commands = block("cluster.md", "# on one host").given({"head": head.ip, "32GiB": "32MiB"})
        export, *serves = commands.code.splitlines()
        token = commands._replace(code=f"{export}; echo $STREAMQ_TOKEN").shell(stdout=subprocess.PIPE).communicate()[0]
        assert re.fullmatch(r"[0-9a-f]{32}\n", token)
        stack.enter_context(pytest.MonkeyPatch.context()).setenv("STREAMQ_TOKEN", token.strip())
        for host, line in zip((head, other), serves, strict=True):
            shell = commands._replace(code=line).shell(*host.command(), stdout=subprocess.PIPE, start_new_session=True)
            stack.enter_context(shell)
            stack.callback(os.killpg, shell.pid, signal.SIGKILL)
            assert "7700" in shell.stdout.readline()
        client = block("cluster.md", "on any host").given({"head": head.ip, "...": "stats = await sq.stats()"})
        with support.Child(_nodes, other, client, token.strip()) as child:
            assert await child.recv() == 2


async def _nodes(_, host, client, token):
    host.enter()
    os.environ["STREAMQ_TOKEN"] = token
    return len((await client.run())["stats"]["cluster"]["nodes"])
