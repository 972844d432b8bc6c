"""`streamq top`. A thread does the asking, so that keys and resizing work while an engine is frozen or away."""

from __future__ import annotations

import contextlib
import curses
import logging
import signal
import sys
import threading
import time
from typing import Any

from streamq.cli.probe import ask
from streamq.cli.text import head
from streamq.cli.view import Line, Style, describe, sentence
from streamq.client.connection.link import Endpoint, Link
from streamq.errors import StreamqError, UsageError

_KEY_WAIT_MS = 100
_QUIT = (ord("q"), ord("Q"))


class _Watcher:
    def __init__(self, endpoint: Endpoint, interval_s: float) -> None:
        """Raises if there is no engine to begin with."""
        link = Link(endpoint)
        self.news: tuple[dict[str, Any], str | None] = ask(link), None  # the latest stats, and why they are old
        threading.Thread(target=self._watch, args=(link, interval_s), name="streamq-top", daemon=True).start()

    def _watch(self, link: Link, interval_s: float) -> None:
        answered_at = time.strftime("%X")
        while True:
            time.sleep(interval_s)
            try:
                link = link if link.is_open else Link(link.endpoint)
                self.news, answered_at = (ask(link), None), time.strftime("%X")
            except StreamqError as error:
                link.close()
                self.news = self.news[0], f"No answer since {answered_at}, and still trying: {error}"


def top(endpoint: Endpoint, interval_s: float) -> None:
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise UsageError("top needs a terminal: `streamq stats` prints the same once, and `--json` is for scripts")
    watcher = _Watcher(endpoint, interval_s)
    logging.disable()  # a line on standard error would tear the screen
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        curses.setupterm()
        if curses.tigetstr("cup") is None:
            raise curses.error("it cannot move its cursor")
    except curses.error as error:
        raise UsageError(f"top cannot draw on this terminal ({error}): set TERM, or use `streamq stats`") from None
    with contextlib.suppress(KeyboardInterrupt):
        curses.wrapper(_run, watcher)


def _run(screen: curses.window, watcher: _Watcher) -> None:
    styles = _styles()
    screen.timeout(_KEY_WAIT_MS)
    first, drawn, lines = 0, None, list[Line]()
    while sys.stdin.isatty():  # which a terminal that has hung up is not
        (height, width), news = screen.getmaxyx(), watcher.news
        if drawn is None or drawn[0] is not news or drawn[1] != width:
            drawn, lines = (news, width), _lines(*news, width)
        page = max(height - 1, 1)
        first = max(min(first, len(lines) - page), 0)
        more = f"lines {first + 1}-{first + page} of {len(lines)}, arrows scroll  " * (len(lines) > page)
        screen.erase()
        for row, line in enumerate(lines[first : first + page]):
            _put(screen, row, line.text, curses.A_DIM if news[1] and line.style != "fault" else styles[line.style])
        _put(screen, page, f"q quits  {more}(rates over {news[0]['activity']['window_s']:.0f} s)", curses.A_DIM)
        if (key := screen.getch()) in _QUIT:
            return
        moves = {curses.KEY_DOWN: 1, curses.KEY_UP: -1, curses.KEY_NPAGE: page, curses.KEY_PPAGE: -page}
        first += (moves | {curses.KEY_END: len(lines), curses.KEY_HOME: -len(lines)}).get(key, 0)


def _lines(stats: dict[str, Any], trouble: str | None, width: int) -> list[Line]:
    lines = list(describe(stats, width))
    return lines if trouble is None else [*sentence(trouble, width, "fault"), Line(""), *lines]


def _styles() -> dict[Style, int]:
    styles: dict[Style, int] = {"plain": 0, "title": curses.A_REVERSE, "notice": curses.A_BOLD, "fault": curses.A_BOLD}
    with contextlib.suppress(curses.error):
        curses.curs_set(0)
    with contextlib.suppress(curses.error, ValueError):  # no colours
        curses.use_default_colors()
        curses.init_pair(1, curses.COLOR_RED, -1)
        styles["fault"] |= curses.color_pair(1)
    return styles


def _put(screen: curses.window, row: int, text: str, style: int) -> None:
    text = text.encode(screen.encoding, "backslashreplace").decode(screen.encoding)
    with contextlib.suppress(curses.error):  # the last cell, or a row that a resize has just taken away
        screen.addstr(row, 0, head(text, screen.getmaxyx()[1]), style)
