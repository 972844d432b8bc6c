"""Lays text out in a terminal's cells. Whatever is not printable is shown as an escape, and so cannot act."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterator, Sequence
from typing import NamedTuple

_GAP = "  "
_NAME_CELLS_MIN, _NAME_CELLS_MAX = 12, 48


class Column(NamedTuple):
    title: str
    need: int  # the columns with the least need go first when the terminal is narrow


def printable(text: str) -> str:
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def cells(text: str) -> int:
    return len(text) if text.isascii() else sum(map(_cells_of, text))


def _cells_of(char: str) -> int:
    return 0 if unicodedata.category(char) in ("Mn", "Me") else 1 + (unicodedata.east_asian_width(char) in "WF")


def head(text: str, width: int) -> str:
    """As much of the start as fits."""
    for index, char in enumerate(text):
        if (width := width - _cells_of(char)) < 0:
            return text[:index]
    return text


def _shorten(text: str, width: int) -> str:
    """The middle goes, since names often differ only at the end."""
    if cells(text) <= width:
        return text
    end = head(text[::-1], (width - 1) // 2)[::-1]
    return f"{head(text, width - 1 - cells(end))}~{end}"


def wrap(text: str, width: int, indent: str = "  ") -> Iterator[str]:
    while cells(text) > width >= len(indent) + 2:
        line = head(text, width + 1)
        cut = line.rfind(" ") if " " in line[len(indent) + 1 :] else len(head(text, width))
        yield text[:cut]
        text = indent + text[cut:].lstrip(" ")
    yield text


def table(columns: Sequence[Column], rows: Sequence[Sequence[str]], width: int) -> list[str]:
    """The first column is names, and the others are figures, which are shown whole or not at all."""
    lines = [[column.title for column in columns], *([printable(cell) for cell in row] for row in rows)]
    widths = {index: max(cells(line[index]) for line in lines) for index in range(len(columns))}
    name_cells = min(widths.pop(0), _NAME_CELLS_MAX)
    while (room := width - sum(widths.values()) - len(_GAP) * len(widths)) < min(name_cells, 2 * _NAME_CELLS_MIN):
        if not widths or (room >= _NAME_CELLS_MIN and len(widths) <= 4):
            break
        del widths[min(widths, key=lambda index: columns[index].need)]
    name_cells = max(min(name_cells, room), 1)
    laid_out = []
    for line in lines:
        name = _shorten(line[0], name_cells)
        figures = (line[index].rjust(size) for index, size in widths.items())
        laid_out.append(_GAP.join([name + " " * (name_cells - cells(name)), *figures]).rstrip())
    return laid_out
