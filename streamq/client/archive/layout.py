"""How samples lie in an exported file: plain columns for any reader, and one of notes that make an import exact.

A row has a note only where its plain columns leave something out: a tuple that shows as a list, an integer among
floats, a field that is None and not absent, the chunks of an appended one. The `Layout` is in the file's metadata.
"""

from __future__ import annotations

from typing import Any

import msgspec
import pyarrow as pa

from streamq.client.archive.samples import ABSENT, Chunks, Samples, Sealed
from streamq.columnar import arrays, unused
from streamq.columnar.forms import NONE, Form, form_of, widest, widest_of
from streamq.errors import StorageError
from streamq.protocol.messages import Loose
from streamq.units.values import ValueCodec

VERSION = 1
NOTES = "_streamq"
_METADATA = b"streamq"
_TAGS = ""  # among a note's fields, none of which can have that name


class _Note(msgspec.Struct, omit_defaults=True):
    exact: dict[str, bytes] = {}  # values as a unit has them
    sealed: dict[str, Sealed] = {}
    chunks: dict[str, Chunks] = {}
    failure: str | None = None


class Layout(msgspec.Struct, frozen=True):
    version: int = VERSION
    fields: dict[str, Form] = {}
    tags: Form = NONE
    loose: Loose | None = None  # it is a drop-in's partition, whose rows may differ in type

    @classmethod
    def of(cls, schema: pa.Schema) -> Layout | None:
        """None for a file that streamq did not write."""
        if (data := (schema.metadata or {}).get(_METADATA)) is None:
            return None
        if (version := msgspec.json.decode(data).get("version")) != VERSION:
            raise StorageError(f"its layout has version {version!r:.20}, and this streamq reads {VERSION}: upgrade it")
        return msgspec.json.decode(data, type=cls)

    @property
    def own(self) -> list[str]:
        return [unused(name, self.fields) for name in ("key", "version", "tags", "dropped", NOTES)]

    @property
    def schema(self) -> pa.Schema:
        key, version, tags, dropped, notes = self.own
        columns = [(key, pa.string()), (version, pa.int64()), (tags, arrays.arrow_type(self.tags))]
        columns += [(name, arrays.arrow_type(form)) for name, form in self.fields.items()]
        columns += [(dropped, pa.bool_()), (notes, pa.binary())]
        return pa.schema(columns, {_METADATA: msgspec.json.encode(self)})

    def widened(self, samples: Samples) -> Layout:
        forms = {name: form_of(_shown(values)) for name, values in samples.fields.items()}
        return Layout(VERSION, widest_of(self.fields, forms), widest(self.tags, form_of(samples.tags)), self.loose)

    def encode(self, samples: Samples, codec: ValueCodec) -> pa.Table:
        notes = [_Note(chunks=c, failure=why) for c, why in zip(samples.chunks, samples.failures, strict=True)]
        columns = [pa.array(samples.keys, pa.string()), pa.array(samples.versions, pa.int64())]
        for name, form in {_TAGS: self.tags, **self.fields}.items():
            values = samples.tags if name == _TAGS else samples.fields.get(name, [ABSENT] * len(notes))
            array, inexact = arrays.encode(_shown(values), form)
            columns.append(array)
            for row, value in enumerate(values):
                if type(value) is Sealed:
                    notes[row].sealed[name] = Sealed(value.cell, value.leaves)
                elif row in inexact or (value is None and name != _TAGS):
                    notes[row].exact[name] = codec.encode(value)
        encoded = [msgspec.msgpack.encode(note) for note in notes]
        columns += [
            pa.array(samples.dropped),
            pa.array([each if len(each) > 1 else None for each in encoded], "binary"),
        ]
        return pa.Table.from_arrays(columns, schema=self.schema)

    def decode(self, batch: pa.RecordBatch, codec: ValueCodec) -> Samples:
        """The batch has this layout's `schema`."""
        keys, versions, tags, dropped, encoded = map(batch.column, self.own)
        shown = {name: arrays.decode(batch.column(name), form) for name, form in self.fields.items()}
        fields = {name: [ABSENT if value is None else value for value in values] for name, values in shown.items()}
        samples = Samples.plain(keys.to_pylist(), arrays.decode(tags, self.tags), versions.to_pylist(), fields, 0)
        samples.dropped, samples.nbytes = dropped.to_pylist(), batch.nbytes
        for row, data in enumerate(encoded.to_pylist()):
            if data is not None:
                note = msgspec.msgpack.decode(data, type=_Note)
                samples.chunks[row], samples.failures[row] = note.chunks, note.failure
                for name, cell in note.exact.items():
                    (samples.tags if name == _TAGS else fields[name])[row] = codec.decode_rows([cell], 1)[0]
                for name, sealed in note.sealed.items():
                    fields[name][row] = Sealed(sealed.cell, sealed.leaves, shown[name][row])
        return samples


def _shown(values: list[Any]) -> list[Any]:
    return [None if value is ABSENT else value.shown if type(value) is Sealed else value for value in values]
