"""Checks the layout options of `consume`, and sorts them by field."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple, TypedDict

import numpy as np

from streamq.errors import UsageError, name_some

INT32_MAX = (1 << 31) - 1

_Form = Literal["ragged", "padded", "packed"]
_Side = Literal["right", "left"]
Windows = tuple[range, ...]  # of one row, in order
Cut = Callable[[str, list[str], list[int], "Layout"], tuple[list[Windows], "Layout"]]
"""From a field, its keys, its rows' lengths and its layout: what to keep of each row, and the layout of that."""


class LayoutOptions(TypedDict, total=False):
    """Each is one value for every field, or a mapping with a value for some fields."""

    layout: _Form | Mapping[Any, _Form]
    pad_value: float | Mapping[Any, float]
    pad_to: int | Mapping[Any, int | None] | None
    pad_multiple: int | Mapping[Any, int]
    pad_side: _Side | Mapping[Any, _Side]
    seq_dim: int | Mapping[Any, int]


class Layout(NamedTuple):
    """One field's options. If it was `named` in `layout=`, it must hold tensors of rank 1 and up."""

    named: bool
    layout: str = "ragged"
    pad_value: Any = 0
    pad_to: int | None = None
    pad_multiple: int = 1
    pad_side: str = "right"
    seq_dim: int = 0
    cut: Cut | None = None


def take_layouts(fields: Sequence[Any], options: dict[str, Any]) -> dict[str, Layout]:
    """Remove the layout options from `options`, and give the fields that are not to be ragged."""
    given = {option: options.pop(option) for option in LayoutOptions.__annotations__ if option in options}
    chosen: dict[str, dict[str, Any]] = {name: {} for name in fields}
    for option, value in given.items():
        for name, one in (value if isinstance(value, Mapping) else dict.fromkeys(fields, value)).items():
            if name not in chosen:
                raise UsageError(f"{option}= names the field {name!r}, but only {list(fields)} are consumed")
            chosen[name][option] = _checked(option, one.item() if isinstance(one, np.generic) else one)
    named = isinstance(given.get("layout"), Mapping)
    layouts = {name: Layout(named, **some) for name, some in chosen.items() if some.get("layout", "ragged") != "ragged"}
    for option, value in given.items():
        default = Layout._field_defaults[option]
        idle = value.keys() - layouts.keys() if isinstance(value, Mapping) else () if layouts else fields
        if option != "layout" and (idle := [name for name in idle if chosen[name][option] != default]):
            raise UsageError(f"{option}= does nothing to {name_some(idle)} without layout='padded' or 'packed'")
    for name, layout in layouts.items():
        if layout.pad_to is not None and layout.pad_to % layout.pad_multiple:
            raise UsageError(f"field {name!r}: pad_to={layout.pad_to} is no multiple of {layout.pad_multiple}")
        if layout.layout == "packed" and layout.pad_side == "left":
            raise UsageError(f"field {name!r}: a packed column is padded after its last row, so not with 'left'")
    return layouts


def _checked(option: str, value: Any) -> Any:
    whole = isinstance(value, Integral) and not isinstance(value, bool)
    fits, wanted = {
        "layout": (
            isinstance(value, str) and value in ("ragged", "padded", "packed"),
            "'ragged', 'padded' or 'packed'",
        ),
        "pad_value": (isinstance(value, Real), "a number"),
        "pad_to": (value is None or (whole and 0 < value <= INT32_MAX), "None or a length above 0"),
        "pad_multiple": (whole and 0 < value <= INT32_MAX, "a length above 0"),
        "pad_side": (isinstance(value, str) and value in ("right", "left"), "'right' or 'left'"),
        "seq_dim": (whole, "an integer"),
    }[option]
    if not fits:
        raise UsageError(f"{option} must be {wanted}, or a mapping of fields to that, not {value!r:.80}")
    return value
