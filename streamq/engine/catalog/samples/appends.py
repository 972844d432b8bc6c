"""The rules for fields that grow chunk by chunk."""

from __future__ import annotations

from bisect import bisect_left

from streamq.engine.catalog.samples.sample import Chunks, Sample
from streamq.engine.catalog.samples.schema import Schema
from streamq.engine.catalog.unit import Unit
from streamq.errors import SampleNotFound, SchemaError
from streamq.protocol.messages import Chunk, Edit

LENGTH_MAX = 1 << 56  # so that sums of lengths stay within 64 bits


def check_edit(edit: Edit, key: str, sample: Sample | None, schema: Schema) -> None:
    """Raise if `apply_edit` could not do it."""
    chunked, written = (sample.chunked or {}, sample.mask) if sample else ({}, 0)
    for name, chunk in (edit.append or {}).items():
        where, chunks = f"field {name!r} of {key!r} in stream {schema.stream!r}", chunked.get(name)
        length = chunks.length if chunks else 0
        if chunks is not None and chunk.form != chunks.form:
            raise SchemaError(f"{where} is made of {chunks.form}, so {chunk.form} cannot be appended to it", [key])
        if chunks is not None and _repeats(chunk, chunks):
            continue
        if written & schema.bits.get(name, 0):
            state = "sealed" if chunks else "written whole"
            raise SchemaError(f"{where} is {state}, so nothing can be appended to it: put() replaces it", [key])
        if length + chunk.length > LENGTH_MAX:
            raise SchemaError(f"{where} would be longer than the limit of {LENGTH_MAX}", [key])
        if chunk.offset not in (None, length):
            raise SchemaError(
                f"{where} has length {length}, and a chunk of {chunk.length} at offset={chunk.offset} neither goes on "
                "from there nor repeats an earlier chunk: get() the field, and append from its end",
                [key],
            )
    for name in edit.seal or ():
        if name not in chunked and name not in (edit.append or ()) and not written & schema.bits.get(name, 0):
            raise SampleNotFound(f"{key!r} of stream {schema.stream!r} has no field {name!r} to seal", [key])


def apply_edit(
    edit: Edit, sample: Sample, unit: Unit, row: int, version: int | None, schema: Schema
) -> tuple[int, bool]:
    """Returns the fields that are sealed now, and whether the sample refers to the row."""
    kept = False
    for name, chunk in (edit.append or {}).items():
        sample.chunked = sample.chunked or {}
        if (chunks := sample.chunked.get(name)) is None:
            chunks = sample.chunked[name] = Chunks(chunk.form, False, [0], [], [])
        if not _repeats(chunk, chunks):
            chunks.bounds.append(chunks.length + chunk.length)
            chunks.rows.append((unit, row))
            chunks.versions.append(version)
            kept = True
    sealed = 0
    for name, chunks in (sample.chunked or {}).items():
        if edit.seal_all or name in (edit.seal or ()):
            chunks.sealed = True
            sealed |= schema.bits[name]
    return sealed, kept


def _repeats(chunk: Chunk, chunks: Chunks) -> bool:
    if not chunk.length:  # only a field's first chunk is kept for its shape alone
        return bool(chunks.rows) and (chunk.offset or 0) <= chunks.length
    if chunk.offset is None:
        return False
    end = bisect_left(chunks.bounds, chunk.offset + chunk.length)
    return chunks.bounds[end - 1 : end + 1] == [chunk.offset, chunk.offset + chunk.length]
