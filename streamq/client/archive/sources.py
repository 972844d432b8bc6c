"""The files that an import takes: streamq's own, and any other Parquet or JSON Lines. All blocking."""

from __future__ import annotations

import datetime
import hashlib
import json
import logging
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Any
from uuid import UUID

from streamq.client.archive.samples import ABSENT, Samples
from streamq.columnar import need_pyarrow
from streamq.columnar.forms import Form
from streamq.errors import SchemaError, name_some
from streamq.sizes import MiB
from streamq.units.values import ValueCodec

_log = logging.getLogger(__name__)
_SUFFIXES = ".parquet", ".jsonl", ".ndjson"
_LINES_MAX = 1024
_LINES_CHARS_MAX = 2 * MiB


def files_in(path: Path) -> list[Path]:
    """A folder's come in the order of their numbers, as in 9.jsonl and 10.jsonl."""
    if not path.is_dir():
        return [path]
    files = [each for each in path.iterdir() if each.suffix.lower() in _SUFFIXES and each.name[0] not in "._"]
    if not files:
        raise ValueError(f"it has no file that ends in {name_some(_SUFFIXES)}")
    return sorted(files, key=lambda file: re.sub(r"\d+", lambda digits: digits[0].zfill(24), file.name))


def is_parquet(path: Path) -> bool:
    if not path.is_file():  # a pipe cannot be looked into, nor can Parquet be read from one
        return False
    with open(path, "rb") as file:
        found = file.read(4) == b"PAR1" or path.suffix.lower() == ".parquet"
    if found:
        need_pyarrow("importing Parquet")
    return found


@dataclass
class Columns:
    """Which columns of a foreign file are not fields. Without a name, "key", "tags" and "version" do, if they can."""

    key: str | None = None
    version: str | None = None
    tags: Sequence[str] = ()  # each stays a field too
    _seen: set[str] = field(default_factory=set)

    def samples(self, fields: dict[str, list[Any]], path: Path, rows: Sequence[int], nbytes: int) -> Samples:
        for name in filter(None, [self.key, self.version, *self.tags]):
            if name not in fields:
                raise SchemaError(f"it has no column {name!r}, only {name_some(list(fields), 20)}")
        tags = self._take(fields, None, "tags", dict) or [None] * len(rows)
        versions = self._take(fields, self.version, "version", int) or [None] * len(rows)
        named = {name: fields[name] for name in self.tags}
        tags = [
            {name: tag for name, tag in (own or {}).items() if tag is not None}
            | {name: values[row] for name, values in named.items() if values[row] is not ABSENT}
            for row, own in enumerate(tags)
        ]
        # Files of one name from two runs must not share keys, and a second import of one file must.
        stem = f"{path.stem[:200]}.{hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:4]}"
        keys = [f"{stem.encode(errors='replace').decode()}-{row}" for row in rows]
        for row, key in enumerate(self._take(fields, self.key, "key", str, int) or ()):
            if key is not None:
                keys[row] = str(key)
                if keys[row] in self._seen:
                    raise SchemaError(f"the key {key!r} comes twice: name a column of unique keys, or key='' for none")
                self._seen.add(keys[row])
        return Samples.plain(keys, tags, versions, fields, nbytes)

    def _take(self, fields: dict[str, list[Any]], given: str | None, default: str, *kinds: type) -> list[Any] | None:
        if (name := default if given is None else given) not in fields:
            return None
        values = [None if value is ABSENT else value for value in fields[name]]
        if int in kinds:  # pandas writes integers as floats, once one of them is missing
            values = [int(value) if type(value) is float and value.is_integer() else value for value in values]
        if wrong := [value for value in values if value is not None and type(value) not in kinds]:
            if given is not None:
                raise SchemaError(f"column {name!r} has {wrong[0]!r:.80}, which cannot be a {default}")
            return None
        if given is None:
            del fields[name]
        return values


def read_lines(path: Path, columns: Columns) -> Iterator[Samples]:
    def samples() -> Samples:
        names = dict.fromkeys(name for row in rows.values() for name in row)
        fields = {name: [row.get(name, ABSENT) for row in rows.values()] for name in names}
        return columns.samples(fields, path, list(rows), chars)

    rows: dict[int, dict[str, Any]] = {}
    chars = 0
    with open(path, encoding="utf-8-sig") as file:
        for number, line in enumerate(file, 1):
            if line.isspace():
                continue
            try:
                rows[number] = row = json.loads(line)  # which, unlike msgspec, takes the NaN that Python writes
            except (ValueError, RecursionError) as error:
                raise ValueError(f"it is not Parquet, and line {number} is not JSON ({error}): {line!r:.80}") from None
            if type(row) is not dict:
                raise ValueError(f"line {number} is not an object, as each must be in JSON Lines: {line!r:.80}")
            chars += len(line)
            if len(rows) >= _LINES_MAX or chars >= _LINES_CHARS_MAX:
                yield samples()
                rows, chars = {}, 0
    if rows:
        yield samples()


def read_parquet(path: Path, columns: Columns, codec: ValueCodec) -> Iterator[Samples]:
    from streamq.client.archive import parquet
    from streamq.client.archive.layout import NOTES, Layout
    from streamq.columnar.arrays import decode

    with parquet.opened(path) as file:
        layout, schema = Layout.of(file.schema_arrow), file.schema_arrow
        if layout is not None and layout.schema.equals(schema):
            if columns.key is not None or columns.version is not None or columns.tags:
                raise SchemaError("it is an export, which has its own keys, versions and tags: name no columns")
            yield from (layout.decode(batch, codec) for batch in parquet.batches_in(file))
            return
        if len(set(schema.names)) < len(schema.names):
            raise ValueError("two of its columns have one name")
        names = [name for name in schema.names if name != NOTES and not name.startswith("__index_level_")]
        if rewritten := NOTES in schema.names:
            _log.warning("another program has rewritten the export %s, so its values have Parquet's types", path)
        if has_drops := rewritten and "dropped" in names and schema.field("dropped").type == "bool":
            names.remove("dropped")
        tensors = {name: form for name in names if name not in columns.tags and (form := _tensor_form(file, name))}
        first = 1
        for batch in parquet.batches_in(file):
            fields = {n: decode(batch[n], tensors[n]) if n in tensors else _values(batch[n]) for n in names}
            samples = columns.samples(fields, path, range(first, first + len(batch)), batch.nbytes)
            if has_drops:
                samples.dropped = batch["dropped"].to_pylist()
            yield samples
            first += len(batch)


def _tensor_form(file: Any, name: str) -> Form | None:
    """A column of lists of numbers becomes tensors, unless there are nulls among the numbers."""
    import pyarrow as pa

    from streamq.client.archive.parquet import batches_in

    kind = file.schema_arrow.field(name).type
    if not (pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)):
        return None
    item = kind.value_type
    if not (pa.types.is_integer(item) or pa.types.is_floating(item) or pa.types.is_boolean(item)):
        return None
    if any(batch[name].flatten().null_count for batch in batches_in(file, [name])):
        return None
    return _row_form(item)


def _row_form(item: Any) -> Form:
    return Form("tensor", item.to_pandas_dtype().__name__.rstrip("_"), 1)


def _values(array: Any) -> list[Any]:
    if getattr(array.type, "extension_name", None) == "arrow.fixed_shape_tensor":  # whose lists are flat
        from streamq.columnar.arrays import decode

        shape, order = array.type.shape, array.type.permutation or range(len(array.type.shape))
        rows = decode(array.storage, _row_form(array.type.value_type))
        return [None if row is None else row.reshape(shape).permute(list(order)) for row in rows]
    values: list[Any] = array.to_pylist()
    return _plain(values) if re.search("time|date|duration|decimal|uuid", str(array.type)) else values


def _plain(value: Any) -> Any:
    """In place of the types that a stream does not take."""
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, datetime.timedelta):
        return value.total_seconds()
    return float(value) if isinstance(value, Decimal) else str(value) if isinstance(value, UUID) else value


def survey(files: Sequence[Path]) -> tuple[int | None, Any]:
    """How many samples there are, if that is known; and whether they are from a drop-in's partition, as `loose`."""
    if not all(map(is_parquet, files)):
        return None, None
    from streamq.client.archive import parquet
    from streamq.client.archive.layout import Layout

    count, loose = 0, None
    for path in files:
        with parquet.opened(path) as file:
            count, loose = count + file.metadata.num_rows, loose or (Layout.of(file.schema_arrow) or Layout()).loose
    return count, loose
