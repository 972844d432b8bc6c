"""Says which ranges of each row a reader gets: those that `get` was given, or a context-parallel rank's share."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

from streamq.client.batch.padding_options import Layout, Windows
from streamq.errors import CapacityError, UsageError, name_some
from streamq.protocol.messages import Bounds, ConsumeOptions
from streamq.sizes import round_up

_INDEX_MAX = 1 << 62


class Ranges(NamedTuple):
    """A row has the positions `ranges` of a value that is `length` long. Any from `length` on are padding."""

    length: int
    ranges: tuple[range, ...]


def check_ranges(ranges: object, fields: Sequence[Any] | None, keys: int) -> dict[Any, list[Bounds]]:
    """For each field, the bounds of every key, or one pair for all."""
    if not isinstance(ranges, Mapping):
        raise UsageError(f"ranges= takes a mapping of fields to slices, not {ranges!r:.80}")
    checked = {}
    for field, given in ranges.items():
        name = field[0] if type(field) is tuple and len(field) == 1 else field
        if fields is not None and name not in fields:
            raise UsageError(f"ranges= names the field {name!r}, but only {list(fields)} are read")
        if not (isinstance(given, slice) or (isinstance(given, list | tuple) and len(given) == keys)):
            raise UsageError(f"ranges[{name!r}] must be a slice, or one for each of {keys} keys, not {given!r:.80}")
        slices = [given] if isinstance(given, slice) else given or [slice(None)]
        checked[name] = [_bounds(name, each) for each in slices]
    return checked


def _bounds(name: object, given: Any) -> Bounds:
    try:
        if type(given) is slice and given.indices(0)[2] == 1:
            start, stop = (None if end is None else int(end) for end in (given.start, given.stop))
            return start and max(min(start, _INDEX_MAX), -_INDEX_MAX), stop and max(min(stop, _INDEX_MAX), -_INDEX_MAX)
    except (TypeError, ValueError):
        pass
    raise UsageError(f"ranges[{name!r}] takes slices of integers with no step, not {given!r:.80}")


def sliced(bounds: Sequence[Bounds]) -> Layout:
    def cut(name: str, keys: list[str], lengths: list[int], layout: Layout) -> tuple[list[Windows], Layout]:
        return [(range(length)[slice(*bounds[row % len(bounds)])],) for row, length in enumerate(lengths)], layout

    return Layout(True, cut=cut)


def split(layouts: dict[Any, Layout], names: object, fields: Sequence[Any], options: ConsumeOptions) -> None:
    """Give the fields in `names`, which is `cp_fields`, their cut for this rank."""
    if options.cp_size is None or options.cp_rank is None:
        if names is not None:
            raise UsageError("cp_fields= needs cp_rank= and cp_size= as well")
        return
    if not (isinstance(names, list | tuple | set | frozenset) and names):
        raise UsageError(f"cp_size= needs cp_fields=, a list of the fields to split by token, not {names!r:.80}")
    rank, size, zigzag = options.cp_rank, options.cp_size, options.cp_split == "zigzag" and options.cp_size > 1
    shares = (rank, 2 * size - 1 - rank) if zigzag else (rank,)
    for name in names:
        if name not in fields:
            raise UsageError(f"cp_fields= names the field {name!r}, but only {list(fields)} are consumed")
        layout = layouts.get(name, Layout(False))
        if (layout.pad_to or 0) % (size * len(shares)):
            raise UsageError(
                f"field {name!r}: pad_to={layout.pad_to} does not split in {size * len(shares)} equal parts"
            )
        layouts[name] = layout._replace(cut=partial(_share, shares, size))


def _share(
    shares: tuple[int, ...], ranks: int, name: str, keys: list[str], lengths: list[int], layout: Layout
) -> tuple[list[Windows], Layout]:
    """What is split is the dimension that one rank alone would get, padding and all. A pack's zigzag is by row."""
    parts = ranks * len(shares)
    multiple = math.lcm(layout.pad_multiple, parts)

    def windows(width: int) -> Windows:
        return tuple(range(width // parts * share, width // parts * (share + 1)) for share in shares)

    def real(width: int, start: int, length: int) -> Windows:
        """Of a row that begins at `start` of the width."""
        return tuple(range(length)[max(x.start - start, 0) : max(x.stop - start, 0)] for x in windows(width))

    if layout.layout == "ragged":
        return [real(round_up(length, parts), 0, length) for length in lengths], layout
    by_row = layout.layout == "packed" and len(shares) > 1
    widths = [round_up(length, multiple) for length in lengths] if by_row else lengths
    needed = sum(widths) if layout.layout == "packed" else max(widths, default=0)
    if needed > (width := layout.pad_to or round_up(needed, multiple)):
        over = keys if layout.layout == "packed" else [key for key, n in zip(keys, lengths, strict=True) if n > width]
        raise CapacityError(
            f"field {name!r} of {name_some(over)} is {needed} long when {layout.layout}, over pad_to={width}, and "
            "nothing is cut short: consume with a larger pad_to, or fewer or shorter samples",
            over,
        )
    if by_row:
        chosen = list(map(windows, widths))
    elif layout.layout == "packed":
        chosen = [real(width, start, n) for start, n in zip(accumulate(lengths, initial=0), lengths, strict=False)]
    else:
        chosen = [real(width, width - length if layout.pad_side == "left" else 0, length) for length in lengths]
    return chosen, layout._replace(pad_to=width // ranks, pad_multiple=1)
