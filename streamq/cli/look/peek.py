"""`streamq peek`: a table of samples, one sample, or a histogram."""

from __future__ import annotations

import contextlib
import json
import sys
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from typing import Any

from rich.cells import cell_len
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text

from streamq import Stream
from streamq.cli.look.histogram import Histogram
from streamq.cli.look.source import Source
from streamq.cli.look.tokens import Decoder
from streamq.client.archive.calls import scanner_for
from streamq.client.archive.samples import ABSENT, Samples, Sealed
from streamq.client.archive.sealing import SealingCodec
from streamq.client.batch.show import brief, type_of
from streamq.client.read.scan import Scanner, Seen
from streamq.errors import SampleNotFound, UsageError, name_some
from streamq.protocol.jobs import TAG_MARK
from streamq.protocol.messages import chunks_in
from streamq.terminal import console, printable

_CELL_CHARS = 120
_VALUE_CHARS = 400
_TEXT_CHARS = 8000
_CHUNKS_SHOWN = 12
_COLUMN_CELLS_MIN, _GAP_CELLS = 16, 2


def tag_filter(wanted: Sequence[tuple[str, str]]) -> Callable[[dict[str, Any]], bool] | None:
    """A value matches as it is typed, or as JSON: step=3 finds 3, 3.0 and "3"."""
    choices: dict[str, list[Any]] = {}
    for name, text in wanted:
        choices.setdefault(name, []).append(text)
        with contextlib.suppress(ValueError):
            choices[name].append(json.loads(text))

    def matches(tags: dict[str, Any]) -> bool:
        found = {name: _tag(tags[name]) for name in choices if name in tags}
        return all(name in found and _is_among(found[name], some) for name, some in choices.items())

    return matches if choices else None


def _is_among(tag: Any, choices: list[Any]) -> bool:
    return str(tag) in choices or (isinstance(tag, int | float | list | dict | None) and tag in choices)


def _tag(value: Any) -> Any:
    if type(value) is bytes and value.startswith(TAG_MARK):
        return _shown(SealingCodec().decode_rows([value[len(TAG_MARK) :]], 1)[0])
    return value


def _shown(value: Any) -> Any:
    return value.shown if type(value) is Sealed else value


class Peek:
    def __init__(
        self, source: Source, name: str, fields: list[str] | None, tags: Sequence[tuple[str, str]], decoder: Decoder
    ) -> None:
        self._source = source
        self._name = name
        self._fields = fields
        self._where = tag_filter(tags)
        self._decoder = decoder
        self._console = console()

    async def table(self, limit: int, newest: bool) -> None:
        rows: list[dict[tuple[int, str], str]] = []  # by a column's place in the order, and its heading
        async with self._scanning(self._fields, order="newest" if newest else "oldest", standings=True) as (_, scanner):
            while scanner.page.ahead and len(rows) < limit:
                if self._where is None:
                    scanner.request.samples = limit - len(rows)
                seen = (await scanner.next_page())[: limit - len(rows)]
                rows += self._rows(seen, scanner.names(seen))
        self._check_fields(scanner, {heading for row in rows for place, heading in row if place in (2, 3)})
        counts = self._source.streams()[self._name]
        kept = f", and keeps {counts['samples_kept']:,} more to look at" * bool(counts["samples_kept"])
        which = f"{len(rows):,} {'newest' if newest else 'oldest'}{' that match' * bool(self._where)}"
        self._say(f"Stream {self._name!r} holds {counts['samples']:,} samples{kept}." + f" The {which}:" * bool(rows))
        if rows:
            self._draw(rows[::-1] if newest else rows)
        elif self._where is not None:
            self._say("None has those tags.")
        elif counts["samples_written"]:
            self._say("Samples go once every task is done with them: keep_last=N or `export --follow` keeps them.")

    async def sample(self, key: str, full: bool) -> None:
        async with self._scanning(self._fields, keys=[key], standings=True) as (stream, scanner):
            seen, drops = await scanner.next_page(), (await stream.list_drops()).drops
        reasons = {drop.task: drop.reason for drop in drops if key in drop.keys}
        if not seen:
            why = "".join(f"; task {task!r} dropped it as {reason!r}" for task, reason in reasons.items())
            raise SampleNotFound(
                f"stream {self._name!r} has no key {key!r}{' with those tags' * bool(self._where)}{why}"
            )
        samples, found = Samples.of(seen, scanner.names(seen)), seen[0].found
        self._check_fields(scanner, seen[0].part.fields)
        self._say(f"Sample {key!r} of stream {self._name!r}, version {samples.versions[0]}", "bold")
        if found.failure is not None:
            self._say(f"Marked failed: {brief(found.failure, _TEXT_CHARS)}")
        for name, value in (samples.tags[0] or {}).items():
            self._say(f"tag {name}: {brief(_tag(value), sys.maxsize // 4 if full else _VALUE_CHARS)}")
        for task, standing in (found.standings or {}).items():
            is_dropped = task in reasons and standing in ("done", "dropped")
            self._say(f"task {task}: {f'dropped as {reasons[task]!r}' if is_dropped else standing}")
        for name, (value,) in samples.fields.items():
            self._say("")
            self._say(f"{name}: {'not written, or deleted' if value is ABSENT else type_of(_shown(value))}", "bold")
            if (chunks := samples.chunks[0].get(name)) is not None:
                parts = [f"{at}:{at + n} at version {v}" for at, n, v in chunks_in(chunks.runs, chunks.versions)]
                some = ", ".join(parts if full or len(parts) <= _CHUNKS_SHOWN else [*parts[:_CHUNKS_SHOWN], "..."])
                self._say(f"{len(parts):,} chunks, {'sealed' if chunks.sealed else 'not sealed'}: {some}", "dim", 2)
            for line in () if value is ABSENT or value is None else self._lines(name, _shown(value), full):
                self._say(line, indent=2)

    async def histogram(self, name: str) -> None:
        field, tag, is_field = Histogram(), Histogram(), False
        async with self._scanning([name]) as (_, scanner):
            while scanner.page.ahead:
                samples = Samples.of(await scanner.next_page(), [name])
                for value, tags in zip(samples.fields[name], samples.tags, strict=True):
                    is_field |= value is not ABSENT
                    field.add(None if value is ABSENT else _shown(value))
                    tag.add(_tag((tags or {}).get(name)))
        found = field if is_field else tag
        if not found.numbers and found.others and found.others.keys() <= {"without it", "not a number"}:
            fields = name_some([column[0] for column in scanner.page.columns], 20) or "none"
            raise UsageError(f"no sample has numbers in a field or tag {name!r}: the fields are {fields}")
        for line in found.lines(printable(name), self._console.width):
            self._say(line)

    @contextlib.asynccontextmanager
    async def _scanning(self, fields: list[str] | None, **request: Any) -> AsyncIterator[tuple[Stream, Scanner]]:
        async with self._source.client(self._name) as client:
            stream = await client.stream(self._name, create=False)
            yield stream, scanner_for(stream._channel, stream._read, fields, self._where, **request)

    def _check_fields(self, scanner: Scanner, seen: Any) -> None:
        known = [column[0] for column in scanner.page.columns]
        if known and (unknown := [name for name in self._fields or () if name not in known and name not in seen]):
            self._say(f"No sample has the field {name_some(unknown)}: the fields are {name_some(known, 20)}.")

    def _rows(self, seen: list[Seen], names: list[str]) -> Iterator[dict[tuple[int, str], str]]:
        """Numbers come ahead of the other fields, so that a narrow terminal has room for a reward."""
        samples = Samples.of(seen, names)
        for at, each in enumerate(seen):
            row = {(0, "KEY"): brief(samples.keys[at], 1024)}
            if samples.versions[at] is not None:
                row[1, "VERSION"] = str(samples.versions[at])
            for name, values in samples.fields.items():
                if (value := _shown(values[at])) is not ABSENT:
                    text = self._decoder.text(name, value, _CELL_CHARS)
                    cell = brief(value if text is None else text, _CELL_CHARS)
                    row[3, name] = cell + " (unsealed)" * (
                        name in samples.chunks[at] and not samples.chunks[at][name].sealed
                    )
            if tags := samples.tags[at]:
                row[4, "TAGS"] = brief(
                    " ".join(f"{n}={brief(_tag(v), _CELL_CHARS)}" for n, v in tags.items()), _CELL_CHARS
                )
            if tasks := each.found.standings:
                row[5, "TASKS"] = brief("; ".join(f"{task}: {how}" for task, how in tasks.items()), _CELL_CHARS)
            yield row

    def _draw(self, rows: list[dict[tuple[int, str], str]]) -> None:
        """Wide columns share the room that narrow ones leave. A key is shown whole, so that it can be copied."""
        places = sorted(dict.fromkeys(place for row in rows for place in row), key=lambda place: place[0])
        cells = {place: [printable(place[1]), *(printable(row.get(place, "-")) for row in rows)] for place in places}
        wanted = {place: max(map(cell_len, column)) for place, column in cells.items()}
        least = {place: min(width, _COLUMN_CELLS_MIN) if place[0] else width for place, width in wanted.items()}
        least |= {place: max(least[place], min(cell_len(cells[place][0]), 2 * _COLUMN_CELLS_MIN)) for place in places}
        widths, room = dict[tuple[int, str], int](), self._console.width + _GAP_CELLS
        for place in sorted(places, key=lambda place: (place[0] > 0, wanted[place] > _COLUMN_CELLS_MIN)):
            if not widths or least[place] + _GAP_CELLS <= room:
                widths[place], room = least[place], room - least[place] - _GAP_CELLS
        while room > 0 and (short := [place for place in widths if widths[place] < wanted[place]]):
            widths[min(short, key=widths.__getitem__)] += 1
            room -= 1
        table = Table(box=None, padding=0, header_style="reverse")
        shown = [place for place in places if place in widths]
        for at, place in enumerate(shown):  # the gap is part of each cell: rich's releases differ in their padding
            gap = " " * _GAP_CELLS * bool(at)
            cells[place] = [gap + _cut(cell, widths[place]) for cell in cells[place]]
            table.columns.append(Column(Text(cells[place][0]), no_wrap=True, overflow="crop", _index=at))
        table.add_row(*(Text("\n".join(cells[place][1:])) for place in shown))
        self._console.print(table)
        if hidden := [place[1] for place in places if place not in widths]:
            self._say(f"No room for {name_some(hidden, 20)}: choose fields with -f, or give a key.", "dim")

    def _lines(self, name: str, value: Any, full: bool) -> Iterator[str]:
        chars = sys.maxsize // 4 if full else _VALUE_CHARS
        if isinstance(value, dict) and value:
            for key, item in list(value.items())[: None if full else _VALUE_CHARS // 8]:
                text = self._decoder.text(str(key), item)
                yield f"{brief(key, _CELL_CHARS)}: {brief(item if text is None else text, chars)}"
            yield from ["..."] * (not full and len(value) > _VALUE_CHARS // 8)
            return
        if not isinstance(value, str):
            yield brief(value, chars).removeprefix(f"{type_of(value)} ")
        if (text := value if isinstance(value, str) else self._decoder.text(name, value)) is not None:
            if len(text) > _TEXT_CHARS and not full:  # an answer is at the end
                half = _TEXT_CHARS // 2
                gap = f"... {len(text) - 2 * half:,} more characters, which --full shows ..."
                text = "\n".join([text[:half], gap, text[-half:]])
            yield from (f"| {line}" for line in text.split("\n"))

    def _say(self, line: str, style: str = "", indent: int = 0) -> None:
        self._console.print(Padding(Text(printable(line), style), (0, 0, 0, indent), expand=False))


def _cut(text: str, width: int) -> str:
    if cell_len(text) <= width:
        return text
    cut = Text(text)
    cut.truncate(width - 3, overflow="crop")
    return f"{cut.plain}..."
