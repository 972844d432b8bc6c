"""The rules for fields that grow chunk by chunk, which keep two attempts at an episode from being joined.

A chunk may follow another attempt's chunks only if its writer shows that it means to: by saying where it starts, or by
having read the field. After a restart only the second will do, since an offset may refer to what was replaced.
A chunk that repeats an earlier one does nothing, once its writer has found their values equal.
An attempt that has been replaced, or has gone another way, is *ousted*: it must read the field before it adds to it.

A field may begin with a *prefix*, which is no attempt's, and which a restart keeps: what a fork had, or a whole
value. Any chunk may follow a shared prefix. To follow a whole value of the sample's own, it must say where it starts.
"""

from __future__ import annotations

from bisect import bisect_right
from functools import reduce
from itertools import chain
from operator import or_

from streamq.engine.catalog.samples.authors import Author
from streamq.engine.catalog.samples.sample import Chunks, Sample, total_length
from streamq.engine.catalog.samples.schema import Schema
from streamq.engine.catalog.unit import Unit
from streamq.errors import Repeated, SampleNotFound, SchemaError, Whole
from streamq.protocol.messages import Chunk, Edit

LENGTH_MAX = 1 << 56  # so that sums of lengths stay within 64 bits
_REMEDY = "append(..., restart=True) starts the episode again; to resume it, get() the field and append from its end"


def find_prefixes(edit: Edit, key: str, sample: Sample | None, schema: Schema) -> None:
    """Leave in `edit.prefixes` the complete values that its chunks follow, or raise if they must not."""
    given, edit.prefixes = edit.prefixes or {}, None
    if sample is None or not (sample.mask | sample.extra.unfinal) & schema.known(edit.append or ()):
        return
    prefixes, whole, extra = dict[str, Chunk](), list[str](), sample.extra
    for name, chunk in (edit.append or {}).items():
        bit, chunks = schema.bits.get(name, 0), (sample.chunked or {}).get(name)
        where = f"field {name!r} of {key!r} in stream {schema.stream!r}"
        if bit & (extra.doomed | extra.unfinal) or name in extra.links:
            raise SchemaError(f"{where} is being deleted or updated, or is a link: put() replaces it", [key])
        if chunks is not None and bit & extra.inherited:
            prefixes[name] = Chunk(None, chunks.length, chunks.form)
        elif chunks is None and bit & sample.mask:
            is_own = not (bit & extra.inherited or sample.row_with(bit)[0].shared)
            is_fresh = name in given and edit.stamp == _stamp(edit, sample, schema)
            if is_own and (chunk.offset is None or (is_fresh and chunk.offset != given[name].length)):
                raise SchemaError(
                    f"{where} is written whole: to go on from it, give offset= its length, or put() replaces it", [key]
                )
            whole.append(name)
    if whole and not (given.keys() >= set(whole) and edit.stamp == _stamp(edit, sample, schema)):
        lengths = [str(total_length([sample], name, schema.bits[name])) for name in whole]
        facts = [_stamp(edit, sample, schema), *chain(*zip(whole, lengths, strict=True))]
        raise Whole(f"{key!r} of stream {schema.stream!r} has whole values", facts)
    edit.prefixes = prefixes | {name: given[name] for name in whole} or None


def _stamp(edit: Edit, sample: Sample, schema: Schema) -> str:
    return str(sample.stamp(schema.known(edit.append or ())))


def reopened(edit: Edit, sample: Sample, schema: Schema) -> dict[str, Chunks]:
    """The fields of `edit.prefixes`, unsealed."""
    fields = {}
    for name, prefix in (edit.prefixes or {}).items():
        if (old := (sample.chunked or {}).get(name)) is not None:
            fields[name] = old.prefix()
            continue
        fields[name] = chunks = Chunks(prefix.form, False, [0], [], [], base=prefix.length)
        if prefix.length:
            chunks.add(sample.row_with(schema.bits[name]), prefix.length, sample.version)
    return fields


def check_edit(edit: Edit, key: str, sample: Sample | None, schema: Schema, author: Author) -> None:
    """Raise if `apply_edit` must not do it."""
    chunked, written = (sample.chunked or {}, sample.mask) if sample else ({}, 0)
    appended, repeated = edit.append or {}, False
    if sample is not None and edit.prefixes:
        chunked = chunked | reopened(edit, sample, schema)
    for name in {*appended, *(edit.seal or ()), *(chunked if edit.seal_all else ())}:
        chunks, chunk = chunked.get(name), appended.get(name)
        is_written = bool(written & schema.bits.get(name, 0))
        if chunks is None and chunk is None and not is_written:
            raise SampleNotFound(f"{key!r} of stream {schema.stream!r} has no field {name!r} to seal", [key])
        if chunk is None:
            fault = _fault_of_seal(chunks, author)
        elif chunks is None or edit.restart:
            fault = _fault_of_chunk(chunk, _restarted(chunks, chunk.form), author)
        elif chunk.form == chunks.form and _repeats(chunk, chunks):
            fault = _fault_of_repeat(chunk, chunks, edit, name in (edit.seal or ()))
            repeated |= bool(chunk.length)
        else:
            fault = _fault_of_chunk(chunk, chunks, author)
        if fault is not None:
            raise SchemaError(f"field {name!r} of {key!r} in stream {schema.stream!r} {fault}", [key])
    if repeated and edit.same is None:
        raise Repeated(f"{key!r} of stream {schema.stream!r} has a chunk in that place", [key])


def check_beheaded(edit: Edit, key: str, sample: Sample | None, stream: str) -> None:
    """This writer's earlier chunks are gone, so a chunk that starts a field may be the middle of an episode."""
    begun = [name for name, c in ((sample and sample.chunked) or {}).items() if not c.base or c.length > c.base]
    if not edit.restart and any(c.offset is None and name not in begun for name, c in (edit.append or {}).items()):
        raise SampleNotFound(
            f"the earlier chunks of {key!r} in stream {stream!r} were dropped, or undone by a rewind or a restore: "
            "append(..., restart=True) starts the episode again",
            [key],
        )


def _restarted(old: Chunks | None, form: str) -> Chunks:
    return old.prefix() if old is not None and old.base else Chunks(form, False, [0], [], [])


def _fault_of_chunk(chunk: Chunk, chunks: Chunks, author: Author) -> str | None:
    if chunk.form != chunks.form:
        return f"is made of {chunks.form}, so {chunk.form} cannot be appended to it"
    if chunks.sealed:
        return "is sealed, so nothing can be appended to it: put() replaces it"
    if chunks.length + chunk.length > LENGTH_MAX:
        return f"would be longer than the limit of {LENGTH_MAX}"
    if chunk.offset not in (None, chunks.length):
        return (
            f"has length {chunks.length}, and a chunk of {chunk.length} at offset={chunk.offset} neither goes on "
            f"from there nor repeats an earlier chunk: {_REMEDY}"
        )
    says_where = chunk.offset is not None and not chunks.restarted
    means_to = chunks.length == chunks.base or says_where or author.continues(chunks.author)
    if _is_ousted(author, chunks) or not (means_to or author.peer in chunks.readers):
        return f"has {chunks.length} items from another attempt, which this chunk would be joined to: {_REMEDY}"
    return None


def oust_if_other(edit: Edit, sample: Sample | None, author: Author) -> None:
    """Its writer has found other values in the place of a chunk, so this attempt has gone another way."""
    for name, chunk in (edit.append or {}).items() if edit.same is False and not edit.restart else ():
        chunks = ((sample and sample.chunked) or {}).get(name)
        if chunks is not None and chunk.form == chunks.form and _repeats(chunk, chunks):
            _oust(author, chunks)


def _fault_of_repeat(chunk: Chunk, chunks: Chunks, edit: Edit, seals: bool) -> str | None:
    if edit.same is False:
        return f"has other values at offset={chunk.offset}, from another attempt: {_REMEDY}"
    if seals and not chunks.sealed and chunk.offset is not None and chunk.offset + chunk.length < chunks.length:
        return f"goes on beyond this last chunk, to length {chunks.length}, from another attempt: {_REMEDY}"
    return None


def _fault_of_seal(chunks: Chunks | None, author: Author) -> str | None:
    ousted = chunks is not None and not chunks.sealed and _is_ousted(author, chunks)
    return f"is from another attempt, which may not be complete: {_REMEDY}" if ousted else None


def check_not_replaced(key: str, sample: Sample, author: Author, stream: str) -> None:
    """An attempt that a restart has replaced writes nothing more. A client may go on to other work on the sample."""
    chunked = (sample.chunked or {}).values()
    if any(c.restarted and _is_ousted(author, c) and (author.permit is not None or not c.sealed) for c in chunked):
        raise SchemaError(f"{key!r} of stream {stream!r} has been restarted by another attempt: {_REMEDY}", [key])


def note_fields(sample: Sample, mask: int, schema: Schema, author: Author) -> None:
    """The author is about to write these fields."""
    chunked = sample.chunked or {}
    if new := mask & ~(sample.mask | schema.mask_of(chunked)):
        for chunks in chunked.values():
            if not chunks.sealed and author.continues(chunks.author):
                chunks.since |= new


def restarted_fields(names: list[str], sample: Sample, schema: Schema, author: Author) -> list[str]:
    """Those named, those that followed from them, and the other unsealed fields of the attempts that are replaced."""
    chunked = sample.chunked or {}
    replaced = [chunked[name] for name in names if name in chunked]
    others = {old.author and old.author.name for old in replaced if not author.continues(old.author)}
    stale = [name for name, c in chunked.items() if not c.sealed and (c.author and c.author.name) in others]
    later = reduce(or_, (chunked[name].since for name in [*names, *stale] if name in chunked), 0)
    return list(dict.fromkeys([*names, *stale, *schema.names(later)]))


def restart(edit: Edit, sample: Sample, schema: Schema, author: Author, whole: int) -> int:
    """Empty the fields, but for their prefixes. The sample is then as old as the chunks that it has left.

    Its `whole` fields go with the rows that have an emptied one, unless an older row has them too. Returns all that go.
    """
    chunked, appended, extra = sample.chunked or {}, edit.append or {}, sample.extra
    emptied, kept, lost, older = schema.mask_of(edit.restart or ()) & whole, list[object](), 0, 0
    for unit, row in sample.whole_rows():
        if unit.shared or unit.mask & whole & extra.inherited or not unit.mask & emptied:
            kept += unit, row
            older |= unit.mask & ~extra.hidden
        else:
            lost |= unit.mask & whole
        whole &= ~unit.mask
    sample.parts, gone = tuple(kept), 0
    for name in [name for name in dict.fromkeys(edit.restart or ()) if name in chunked]:
        old = chunked.pop(name)
        sample.mask &= ~schema.bits[name]
        if name not in appended and not old.base:
            gone |= schema.bits[name]
            continue
        chunks = chunked[name] = _restarted(old, appended[name].form if name in appended else old.form)
        chunks.ousted, chunks.restarted = old.ousted - {author.name}, True
        if old.author is not None and old.author.name != author.name:
            _oust(old.author, chunks)
    sample.mask &= ~(lost & ~older)
    versions = [version for chunks in chunked.values() for version in chunks.versions if version is not None]
    sample.version, sample.newest = min(versions, default=None), max(versions, default=None)
    return gone | lost


def apply_edit(
    edit: Edit, sample: Sample, unit: Unit, row: int, version: int | None, schema: Schema, author: Author
) -> tuple[int, bool]:
    """Returns the fields that are sealed now, and whether the sample refers to the row."""
    kept = False
    for name, chunk in (edit.append or {}).items():
        sample.chunked = sample.chunked or {}
        if (chunks := sample.chunked.get(name)) is None:
            chunks = sample.chunked[name] = Chunks(chunk.form, False, [0], [], [])
        if not _repeats(chunk, chunks):
            chunks.streak = _streak_after(chunk, chunks)
            chunks.add((unit, row), chunk.length, version)
            kept = True
        elif not chunk.length:
            continue
        elif (chunk.offset or 0) + chunk.length < chunks.length:
            if not author.continues(chunks.author):  # it has yet to show that the rest is what it would write
                _oust(author, chunks)
            continue
        chunks.author = sample.author = author
        chunks.readers = frozenset()
        if chunks.ousted:
            chunks.ousted -= {author.name}
    sealed = 0
    for name, chunks in (sample.chunked or {}).items():
        if edit.seal_all or name in (edit.seal or ()):
            chunks.sealed = True
            sealed |= schema.bits[name]
    return sealed, kept


def _oust(author: Author, chunks: Chunks) -> None:
    chunks.ousted |= {author.name}
    chunks.readers -= {author.peer}


def _is_ousted(author: Author, chunks: Chunks) -> bool:
    """Reading the field lets it in again, unless it is a block that has been replaced."""
    has_read = author.peer in chunks.readers and not (chunks.restarted and author.permit is not None)
    return author.name in chunks.ousted and not has_read


def _repeats(chunk: Chunk, chunks: Chunks) -> bool:
    if not chunk.length:  # only a field's first chunk is kept for its shape alone
        return bool(chunks.rows) and (chunk.offset or 0) <= chunks.length
    return chunk.offset is not None and chunks.has_chunk(chunk.offset, chunk.length)


def _streak_after(chunk: Chunk, chunks: Chunks) -> tuple[int, int, int] | None:
    if chunk.streak is None or not chunk.length:
        return None
    stamp, before = chunk.streak
    if not before:
        return stamp, 1, chunks.length
    return (stamp, before + 1, chunks.streak[2]) if chunks.streak and chunks.streak[:2] == chunk.streak else None


def check_merge(edit: Edit, key: str, sample: Sample | None) -> None:
    """Only a writer whose chunks are the last of the field, with none missing and none between, knows their values."""
    for name, merge in (edit.merge or {}).items():
        chunks = ((sample and sample.chunked) or {}).get(name)
        if chunks is None or chunks.streak != (*merge.streak, chunks.length - merge.length):
            raise SchemaError(f"field {name!r} of {key!r} does not end with the chunks that were to be merged", [key])


def apply_merge(edit: Edit, sample: Sample, unit: Unit, row: int) -> None:
    for name, merge in (edit.merge or {}).items():
        chunks = (sample.chunked or {})[name]
        first = bisect_right(chunks.bounds, chunks.length - merge.length) - 1
        chunks.rows[first:] = [(unit, row)]
        del chunks.bounds[first + 1 : -1]
