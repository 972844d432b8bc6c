"""`streamq stats`, and `streamq top` on a pseudo-terminal."""

import contextlib
import fcntl
import json
import os
import pty
import re
import select
import signal
import struct
import subprocess
import sys
import termios
import uuid

import psutil
import pyte
import pytest
from rich.cells import cell_len
from rich.console import Console

import streamq
from streamq.cli.view import describe
from tests.operating.helpers import HOSTILE
from tests.support import eventually_sync, python, serve
from tests.support.processes import PYTHONPATH


class Terminal:
    def __init__(self, stack, *arguments):
        self._master, self.device = pty.openpty()
        for fd in (self._master, self.device):
            stack.callback(os.close, fd)
        self.screen = pyte.Screen(100, 40)
        self._parser = pyte.ByteStream(self.screen)
        fcntl.ioctl(self._master, termios.TIOCSWINSZ, struct.pack("4H", 40, 100, 0, 0))
        env = {name: text for name, text in os.environ.items() if name not in ("LINES", "COLUMNS")}
        env |= {"PYTHONPATH": PYTHONPATH, "TERM": "linux", "LC_ALL": "C.UTF-8"}
        self.modes = termios.tcgetattr(self.device)
        ends = dict.fromkeys(("stdin", "stdout", "stderr"), self.device)
        self.process = stack.enter_context(
            subprocess.Popen([sys.executable, "-m", "streamq", *arguments], env=env, **ends)
        )
        stack.callback(self.process.kill)

    def text(self):
        while select.select([self._master], [], [], 0.02)[0]:
            self._parser.feed(os.read(self._master, 1 << 16))
        # `screen.display` raises if a frame that is still being drawn has covered half of a wide character.
        rows = (self.screen.buffer[y] for y in range(self.screen.lines))
        return "\n".join("".join(row[x].data for x in range(self.screen.columns)).rstrip() for row in rows)

    def until(self, shown, hidden="\0"):
        eventually_sync(lambda: shown in (text := self.text()) and hidden not in text, 60, self.text)

    def press(self, keys):
        os.write(self._master, keys)

    def resize(self, columns, rows):
        self.screen.resize(rows, columns)
        fcntl.ioctl(self._master, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))
        self.process.send_signal(signal.SIGWINCH)

    def check_exit(self):
        eventually_sync(lambda: self.text() is not None and self.process.poll() is not None, 60)
        assert self.process.returncode == 0 and termios.tcgetattr(self.device) == self.modes


@pytest.fixture
def terminal():
    with contextlib.ExitStack() as stack:
        yield lambda *arguments: Terminal(stack, *arguments)


def populate(sq):
    for name in HOSTILE:
        sq.stream(name, tasks=[name]).put("k", {name: 1})


def test_top_follows_an_engine_through_resizes_and_a_restart(terminal):
    with serve("--memory", "8MiB") as engine:
        top = terminal("top", engine.address, "--interval", "0.1")
        top.until("Bottleneck: none")
        with streamq.sync.connect(engine.address) as sq:
            populate(sq)
            stream = sq.stream("rollouts")
            stream.put_many(list(map(str, range(412))), {"x": [0] * 412})
            with stream.consume(["x", "reward"], task="train", batch_size=8, timeout=0.2) as batches:

                def starve():
                    with pytest.raises(streamq.Timeout):
                        next(batches)
                    return top.text()

                words = "Bottleneck: task 'train' of stream 'rollouts' waits on 'reward': 412 samples lack it"
                eventually_sync(lambda: words in starve(), 60, top.text)
    top.until("No answer since")
    top.until("\\x1b[2J\\x1b]0;title\\x07")
    top.until('[bold]"x"[/]\\n{0}%s\\')
    assert top.screen.title == ""
    top.resize(40, 200)
    top.until("LACKING  READY  STARVED", hidden="LEASED")
    top.resize(1, 1)
    top.resize(100, 6)
    top.until("lines 1-5 of")
    top.press(b"\x1b[4~")  # End
    top.until("8.0 MiB", hidden="No answer")
    top.resize(100, 40)
    with serve("--memory", "16MiB", address=engine.address):
        top.until("0% of 16.0 MiB", hidden="No answer")
    top.press(b"q")
    top.check_exit()


def test_top_can_be_ended_while_its_engine_is_frozen(terminal):
    with serve("--memory", "8MiB") as engine:
        top = terminal("top", engine.address, "--interval", "0.1", "--timeout", "600")
        top.until("q quits")
        engine.send_signal(signal.SIGSTOP)
        top.process.terminate()
        top.check_exit()


def test_ctrl_z_gives_the_terminal_back_until_top_goes_on(terminal):
    with serve("--memory", "8MiB") as engine:
        top = terminal("top", engine.address)
        top.until("q quits")
        top.process.send_signal(signal.SIGTSTP)
        eventually_sync(lambda: top.text() and psutil.Process(top.process.pid).status() == psutil.STATUS_STOPPED, 60)
        assert termios.tcgetattr(top.device) == top.modes and not top.screen.cursor.hidden
        top.screen.reset()
        top.process.send_signal(signal.SIGCONT)
        top.until("q quits")
        top.press(b"q")
        top.check_exit()


@pytest.mark.parametrize("encoding", ["utf-8", "ascii"])
def test_names_stay_text_on_a_terminal_and_in_a_pipe_which_gets_plain_whole_lines(terminal, encoding):
    names = {"[red]x[/]": "[red]x[/]", ":smile:": ":smile:", "a\x1b[31m\nb": "a\\x1b[31m\\nb", "w" * 30: "w" * 30}
    with serve("--memory", "8MiB") as engine, streamq.sync.connect(engine.address) as sq:
        for name in [*names, "奖"]:
            sq.stream(name, tasks=["t"]).put("k", {"x": 1})
        env = {"FORCE_COLOR": "1", "COLUMNS": "80", "PYTHONIOENCODING": encoding}
        piped = python("-m", "streamq", "stats", engine.address, "--timeout=60", env=env, check=True).stdout
        shown = terminal("stats", engine.address, "--timeout=60")
        shown.check_exit()
    *short, long = names.values()
    for text, whole in (piped, [*short, long]), (shown.text(), short):
        assert all(re.search(rf"^{re.escape(name)} +open ", text, re.M) for name in whole), text
    assert re.search(r"^(奖|\\u5956) +open ", piped, re.M) and "\x1b" not in piped
    assert re.search(r"^TASK {28,}CONSUMERS  LACKING .* LANDING$", piped, re.M)
    assert {cell.fg for line in shown.screen.buffer.values() for cell in line.values()} == {"default"}


def test_neither_an_engine_nor_a_client_loads_rich():
    code = "import sys, streamq.sync, streamq.cli, streamq.engine.main; print('rich' in sys.modules)"
    assert python("-c", code, check=True).stdout.strip() == "False"


async def test_stats_prints_the_same_over_tcp_and_loads_no_torch(start, tmp_path):
    (tmp_path / "token").write_text("secret")
    (config := tmp_path / "streamq.toml").write_text('token_file = "token"')
    sq = await start(listen="tcp://127.0.0.1:0", config=config)
    async with streamq.connect(sq.address, config=config, paths=["tcp"]) as other:
        for name in HOSTILE:
            await (await other.stream(name, tasks=[name])).put("k", {name: 1})
    stats = await sq.stats()
    run = python("-X", "importtime", "-m", "streamq", "stats", sq.address, "--json", "--config", config, "--timeout=60")
    printed = json.loads(run.stdout)
    assert printed.keys() == stats.keys() and printed["streams"] == stats["streams"]
    assert "streamq.cli.probe" in run.stderr and "torch" not in run.stderr
    for width in (8, 21, 40, 80, 200):
        drawn = Console(width=width).render_lines(describe(printed, width), pad=False)
        lines = ["".join(segment.text for segment in line) for line in drawn]
        assert all(line.isprintable() and cell_len(line) <= width for line in lines)
    assert "has no consumer, and holds 1 sample" in lines[2]


@pytest.mark.parametrize(("command", "message"), [("stats", "no engine answers"), ("top", "needs a terminal")])
def test_with_no_engine_or_no_terminal_the_error_says_so(command, message):
    run = python("-m", "streamq", command, f"ipc://@streamq-test-{uuid.uuid4().hex}")
    assert run.returncode == 1 and message in run.stderr and "Traceback" not in run.stderr
