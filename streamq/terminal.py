"""Output for people, by `rich`. Only the commands import this: neither the engine nor a client loads `rich`."""

from __future__ import annotations

import sys

from rich.console import Console

_PIPE_CELLS = 1 << 16  # so wide that nothing is wrapped or cut


def console(*, stderr: bool = False, plain: bool = False) -> Console:
    """It never reads markup or emoji codes in a string. A pipe always gets `plain` text: no styles, and no wrapping."""
    is_terminal = not plain and (sys.stderr if stderr else sys.stdout).isatty()
    width = None if is_terminal else _PIPE_CELLS
    return Console(stderr=stderr, force_terminal=is_terminal, width=width, markup=False, emoji=False, highlight=False)


def printable(text: str) -> str:
    """Users' text, with escapes in place of what could act on a terminal or is not in its encoding."""
    if not text.isprintable():
        text = "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)
    return text.encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding)
