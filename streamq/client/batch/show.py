"""Values in a few words, and a batch as a table. A sample's text stays text, in a terminal and in HTML."""

from __future__ import annotations

import html
import reprlib
from collections.abc import Sequence
from itertools import islice
from typing import Any

import torch

from streamq.columnar.forms import as_numpy

ROWS_SHOWN = 20
_CELL_CHARS = 40
_HTML_CELL_CHARS = 160


class _Brief(reprlib.Repr):
    """It looks at no more of a value than `chars` could show."""

    def __init__(self, chars: int) -> None:
        super().__init__()
        self.maxstring = self.maxother = self.maxlong = 2 * chars + 8  # so what is cut from the middle is not shown
        self.maxlist = self.maxtuple = self.maxset = self.maxfrozenset = self.maxdict = self._items = chars // 3 + 1
        self.maxlevel = 8
        self._left = chars  # items

    def repr1(self, value: Any, level: int) -> str:
        self._left -= 1
        return "..." if self._left < 0 else super().repr1(value, level)

    def repr_float(self, value: float, _: int) -> str:
        return repr(float(f"{value:.6g}"))

    def repr_int(self, value: int, _: int) -> str:
        return repr(value) if value.bit_length() < 8192 else f"<an integer of {value.bit_length()} bits>"

    def repr_dict(self, value: Any, level: int) -> str:
        items = islice(value.items(), self._items + 1)
        return "{" + ", ".join(f"{self.repr1(k, level - 1)}: {self.repr1(v, level - 1)}" for k, v in items) + "}"

    repr_OrderedDict = repr_TensorDict = repr_dict

    def repr_bytes(self, value: bytes, _: int) -> str:
        return repr(value[: self.maxstring])

    def repr_ndarray(self, value: Any, level: int) -> str:
        if isinstance(value, torch.Tensor) and (value.is_nested or value.layout != torch.strided):
            return self.repr_instance(value, level)
        some = value.reshape(-1)[: self._items + 1]
        items = (as_numpy(some) if isinstance(some, torch.Tensor) else some).tolist()
        return " ".join([type_of(value)] * bool(value.ndim) + [self.repr1(item, level - 1) for item in items])

    repr_Tensor = repr_float64 = repr_float32 = repr_int64 = repr_int32 = repr_ndarray


def type_of(value: Any) -> str:
    if hasattr(value, "dtype") and isinstance(getattr(value, "shape", None), tuple):
        return str(value.dtype).removeprefix("torch.") + (str(list(value.shape)) if value.shape else "")
    size = f"[{len(value)}]" if isinstance(value, str | bytes | list | tuple | set | dict) else ""
    return "None" if value is None else type(value).__name__ + size


def brief(value: Any, chars: int) -> str:
    """One line of at most `chars` characters, with escapes in place of those that are not printable."""
    text = value[: chars + 1] if isinstance(value, str) else _Brief(chars).repr(value)[: chars + 1]
    if not text.isprintable():
        text = "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)
    return text if len(text) <= chars else text[: chars - 3] + "..."


def as_text(columns: Sequence[tuple[str, list[Any]]], caption: str) -> str:
    cells = [[brief(value, _CELL_CHARS) for value in (name, *values)] for name, values in columns]
    padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in cells]
    return "\n".join([*("  ".join(row).rstrip() for row in zip(*padded, strict=True)), caption])


def as_html(columns: Sequence[tuple[str, list[Any]]], caption: str) -> str:
    def line(tag: str, values: Sequence[Any]) -> str:
        cells = (html.escape(brief(value, _HTML_CELL_CHARS)) for value in values)
        return "<tr>" + "".join(f'<{tag} style="text-align: left">{cell}</{tag}>' for cell in cells) + "</tr>"

    head = line("th", [name for name, _ in columns])
    body = "".join(line("td", row) for row in zip(*(values for _, values in columns), strict=True))
    plain = 'class="tex2jax_ignore mathjax_ignore"'  # or a notebook would typeset what is between dollar signs
    return f"<div {plain}><table><thead>{head}</thead><tbody>{body}</tbody></table><p>{html.escape(caption)}</p></div>"
