"""`streamq top`. A thread does the asking, so that keys and resizing work while an engine is frozen or away."""

from __future__ import annotations

import contextlib
import logging
import os
import re
import select
import signal
import sys
import termios
import threading
import time
import tty
from typing import Any

from rich.console import Console, Group
from rich.live import Live
from rich.segment import Segment, SegmentLines
from rich.styled import Styled
from rich.text import Text

from streamq import terminal
from streamq.cli.probe import narrowed
from streamq.cli.view import FAULT, describe, sentence
from streamq.client.connection.link import Endpoint, Link
from streamq.errors import StreamqError, UsageError
from streamq.protocol.messages import Stats
from streamq.threads import spawn

_KEY_WAIT_S = 0.1
_KEY = re.compile(rb"\x1b[\[O](\d~|[A-Z])")  # the group tells the arrows, Page Up, Page Down, Home and End apart
_HOME, _END = (b"H", b"1~", b"7~"), (b"F", b"4~", b"8~")


class _Watcher:
    def __init__(self, endpoint: Endpoint, interval_s: float, stream: str | None) -> None:
        """Raises if there is no engine to begin with."""
        link = Link(endpoint)
        self._stream = stream
        # The latest stats, and why they are old.
        self.news: tuple[dict[str, Any], str | None] = narrowed(link.ask(Stats(1)), stream, required=True), None
        spawn("top", self._watch, link, interval_s)

    def _watch(self, link: Link, interval_s: float) -> None:
        answered_at = time.strftime("%X")
        while True:
            time.sleep(interval_s)
            try:
                link = link if link.is_open else Link(link.endpoint)
                self.news = narrowed(link.ask(Stats(1)), self._stream, required=False), None
                answered_at = time.strftime("%X")
            except StreamqError as error:
                link.close()
                self.news = self.news[0], f"No answer since {answered_at}, and still trying: {error}"


def top(endpoint: Endpoint, interval_s: float, stream: str | None) -> None:
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise UsageError("top needs a terminal: `streamq stats` prints the same once, and `--json` is for scripts")
    if (console := terminal.console()).is_dumb_terminal:
        raise UsageError("top cannot draw on this terminal: set TERM, or use `streamq stats`")
    watcher = _Watcher(endpoint, interval_s, stream)
    modes, suspended = termios.tcgetattr(sys.stdin), threading.Event()
    logging.disable()  # a line on standard error would tear the screen
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    signal.signal(signal.SIGTSTP, lambda *_: suspended.set())  # Ctrl-Z gives the terminal back before it stops
    with contextlib.suppress(KeyboardInterrupt):
        while True:
            try:
                tty.setcbreak(sys.stdin)
                with Live(console=console, screen=True, auto_refresh=False, redirect_stdout=False) as live:
                    _run(live, watcher, suspended)
            finally:
                termios.tcsetattr(sys.stdin, termios.TCSANOW, modes)
            if not suspended.is_set():
                return
            suspended.clear()
            signal.raise_signal(signal.SIGSTOP)


def _run(live: Live, watcher: _Watcher, suspended: threading.Event) -> None:
    """Draws whenever the figures, the size or the scrolling have changed, until q or Ctrl-Z."""
    first, keys, drawn, lines = 0, b"", None, list[list[Segment]]()
    while not suspended.is_set():
        news, (width, height) = now = watcher.news, live.console.size
        if now != drawn:
            lines = _lines(live.console, *news)
        if now != drawn or keys:
            drawn, page = now, max(height - 1, 1)
            moves = {b"A": -1, b"B": 1, b"5~": -page, b"6~": page}
            moves |= dict.fromkeys(_HOME, -len(lines)) | dict.fromkeys(_END, len(lines))
            first = max(min(first + sum(moves.get(key, 0) for key in _KEY.findall(keys)), len(lines) - page), 0)
            more = f"lines {first + 1}-{first + page} of {len(lines)}, arrows scroll  " * (len(lines) > page)
            footer = f"q quits  {more}(rates over {news[0]['activity']['window_s']:.0f} s)"
            shown = SegmentLines([*lines[first : first + page], *[[]] * (page - len(lines))], new_lines=True)
            live.update(Group(shown, Text(footer[:width], "dim")), refresh=True)
        keys = b""
        if select.select([sys.stdin], [], [], _KEY_WAIT_S)[0]:
            keys = os.read(sys.stdin.fileno(), 1024)
            if not keys or b"q" in _KEY.sub(b"", keys).lower():  # a terminal that has hung up gives no keys
                return


def _lines(console: Console, stats: dict[str, Any], trouble: str | None) -> list[list[Segment]]:
    view = describe(stats, console.width)
    return console.render_lines(view if trouble is None else Group(sentence(trouble, FAULT), "", Styled(view, "dim")))
