"""Parquet files, written and read a few megabytes at a time. All blocking.

A Parquet file has one schema, and a later sample may need a wider one. The writer then begins another draft, and in
the end copies its drafts into one file. A file gets its name only once it is whole and on disk.
"""

from __future__ import annotations

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from streamq.client.archive.layout import Layout
from streamq.client.archive.samples import Samples
from streamq.sizes import MiB
from streamq.units.values import ValueCodec

_BATCH_BYTES = 4 * MiB
_BATCH_ROWS_MAX = 4096


@contextlib.contextmanager
def opened(path: Path) -> Iterator[pq.ParquetFile]:
    """Python opens it, since pyarrow would take some names for addresses."""
    with open(path, "rb") as file:
        yield pq.ParquetFile(file, buffer_size=MiB, pre_buffer=False)


def batches_in(file: pq.ParquetFile, columns: list[str] | None = None) -> Iterator[pa.RecordBatch]:
    for index in range(file.num_row_groups):
        group = file.metadata.row_group(index)
        nbytes = group.total_byte_size + sum(8 * group.column(at).num_values for at in range(group.num_columns))
        rows = min(max(_BATCH_BYTES * group.num_rows // max(nbytes, 1), 1), _BATCH_ROWS_MAX)
        yield from file.iter_batches(rows, [index], columns, use_threads=False)


def _encodings(schema: pa.Schema) -> dict[str, Any]:
    """A dictionary of token ids would be built anew for each small row group. Packing their bits is faster."""
    pq.ParquetWriter(empty := pa.BufferOutputStream(), schema).close()
    leaves = list(pq.ParquetFile(empty.getvalue()).schema)
    others = {leaf.path for leaf in leaves if not (leaf.max_repetition_level and leaf.physical_type[:3] == "INT")}
    return {
        "use_dictionary": False,
        "column_encoding": {leaf.path: "DELTA_BINARY_PACKED" for leaf in leaves if leaf.path not in others},
        "write_statistics": [leaf.path for leaf in leaves if not leaf.max_repetition_level],
    }


class Writer:
    """Its drafts are hidden files in `folder`, which readers of a folder pass over."""

    def __init__(self, folder: Path, layout: Layout, codec: ValueCodec) -> None:
        self.layout = layout
        self._folder = folder
        self._codec = codec
        self._drafts: list[Path] = []
        self._open = contextlib.ExitStack()
        self._writer: pq.ParquetWriter | None = None

    def add(self, samples: Samples) -> None:
        if (layout := self.layout.widened(samples)) != self.layout or self._writer is None:
            self.layout = layout
            self._begin()
        self._write(samples)

    def publish(self, path: Path) -> None:
        """What was added becomes that file, and the writer starts afresh, with the layout that it has come to."""
        if self._writer is None:
            self._begin()
        if len(self._drafts) > 1:
            self._copy(list(self._drafts))
        self._name(path)

    def rewrite(self, path: Path) -> None:
        """Give a file that was published earlier today's layout."""
        self._copy([path])
        self._name(path)

    def discard(self) -> None:
        self._writer = None
        with contextlib.suppress(OSError):
            self._open.close()
        while self._drafts:
            self._drafts.pop().unlink(missing_ok=True)

    def _begin(self) -> None:
        self._open.close()
        file = self._open.enter_context(open(draft := self._folder / f".streamq-{secrets.token_hex(8)}.tmp", "xb"))  # noqa: SIM115
        self._drafts.append(draft)
        schema = self.layout.schema
        self._writer = self._open.enter_context(pq.ParquetWriter(file, schema, **_encodings(schema)))

    def _write(self, samples: Samples) -> None:
        assert self._writer is not None
        self._writer.write_table(self.layout.encode(samples, self._codec))

    def _copy(self, sources: list[Path]) -> None:
        self._begin()
        for source in sources:
            with opened(source) as file:
                layout = Layout.of(file.schema_arrow)
                assert layout is not None
                for batch in batches_in(file):
                    self._write(layout.decode(batch, self._codec))

    def _name(self, path: Path) -> None:
        self._open.close()
        with open(self._drafts[-1], "rb") as file:
            os.fsync(file.fileno())
        self._drafts[-1].replace(path)
        self.discard()
