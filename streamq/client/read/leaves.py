"""What leaves add to landing a batch: narrow integers are widened, and leaves inside values get memory of their own."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from streamq.client.batch.locate.leaves import Span, stored_span
from streamq.client.batch.resolve import Tensors, Values
from streamq.paths.driver import CPU, Copy, Source, Target
from streamq.paths.router import Choice
from streamq.paths.shm import gather
from streamq.paths.steps import Steps
from streamq.sizes import round_up
from streamq.units.copying import ON_LOOP_BYTES_MAX, blank_bytes, run_all
from streamq.units.format import ALIGN
from streamq.units.leaves import BYTES, casts
from streamq.units.private_memory import HostPool

Move = Callable[[list[Copy], Target], Steps[tuple[Choice, ...]]]
"""Carries out copies by the best paths. None of them is from a narrow source."""


class LeafLanding:
    def __init__(self, pool: HostPool, move: Move) -> None:
        self._pool = pool
        self._move = move

    def move(self, copies: list[Copy], target: Target) -> Steps[tuple[Choice, ...]]:
        """A `Move` that takes narrow sources too."""
        if not (narrow := [copy for copy in copies if copy[0].narrow]):
            return (yield from self._move(copies, target))
        if sum([copy[3] for copy in copies]) > ON_LOOP_BYTES_MAX:
            yield (0.0,)  # a `get` that looked light by its stored bytes goes to a thread once it waits
        others = [copy for copy in copies if not copy[0].narrow]
        if target.tensor is None:
            paths = yield from self._move(others, target._replace(exclusive=False))
            return *paths, *(yield from self._widen(narrow, target.memory))
        spans, paths = yield from self._land([(source, offset, nbytes) for source, offset, _, nbytes in narrow])
        others += [
            (source, offset, copy[2], nbytes) for (source, offset, nbytes), copy in zip(spans, narrow, strict=True)
        ]
        return *paths, *(yield from self._move(sorted(others, key=lambda copy: copy[2]), target))

    def land_values(self, columns: Iterable[Values | Tensors]) -> Steps[tuple[Choice, ...]]:
        """Each row gets leaves of its own, which outlast the batch and its slot."""
        rows = [row for column in columns if isinstance(column, Values) for row in column.leafy.values()]
        leaves = [(row.landed, number, *leaf) for row in rows for number, leaf in enumerate(row.leaves)]
        staged = [leaf for leaf in leaves if leaf[3] != BYTES or leaf[2][0].remote is not None]
        direct = [leaf for leaf in leaves if leaf[3] == BYTES and leaf[2][0].remote is None]
        spans, paths = yield from self._land([leaf[2] for leaf in staged])
        spans += [leaf[2] for leaf in direct]
        for (landed, number, _, dtype), (source, offset, nbytes) in zip(staged + direct, spans, strict=True):
            if dtype == BYTES:
                landed[number], memory = blank_bytes(nbytes)
                yield from self.move([(source, offset, 0, nbytes)], Target(CPU, memory))
            else:
                landed[number] = source.memory, offset, nbytes
        for row in rows:
            row.leaves = []  # which would keep their units mapped
        return paths

    def widen_views(self, columns: Iterable[Values | Tensors]) -> Steps[None]:
        """For a batch that is used in place: a narrow value is a copy."""
        for column in columns:
            if isinstance(column, Tensors) and (narrow := [i for i, span in enumerate(column.spans) if span[0].narrow]):
                spans, _ = yield from self._land([column.spans[index] for index in narrow])
                for index, span in zip(narrow, spans, strict=True):
                    column.spans[index] = span

    def _land(self, spans: list[Span]) -> Steps[tuple[list[Span], tuple[Choice, ...]]]:
        """The same bytes, each span apart, in private memory. What is on another node is sent once."""
        if not spans:
            return [], ()
        copies, repeats, first, end = list[Copy](), list[tuple[int, int, int]](), dict[tuple[int, int, int], int](), 0
        places = []
        for source, offset, nbytes in spans:
            if source.remote is not None and (at := first.setdefault((id(source), offset, nbytes), end)) != end:
                repeats.append((at, end, nbytes))
            else:
                copies.append((source, offset, end, nbytes))
            places.append((end, nbytes))
            end += round_up(nbytes, ALIGN)
        block = Source("dram", self._pool.take(end))
        paths = yield from self.move(copies, Target(CPU, block.memory, exclusive=not repeats))
        gather([(block, *repeat) for repeat in repeats], block.memory)
        return [(block, *place) for place in places], paths

    def _widen(self, copies: list[Copy], memory: memoryview) -> Steps[tuple[Choice, ...]]:
        stored = [stored_span((source, offset, nbytes)) for source, offset, _, nbytes in copies]
        far = [index for index, span in enumerate(stored) if span[0].remote is not None]
        fetched, paths = yield from self._land([stored[index] for index in far])
        for index, span in zip(far, fetched, strict=True):
            stored[index] = span
        jobs, nbytes_in_all = [], sum(copy[3] for copy in copies)
        for (source, _, at, nbytes), (base, start, length) in zip(copies, stored, strict=True):
            assert source.narrow is not None
            jobs += casts(
                memory[at : at + nbytes], source.narrow.dtype, base.memory[start : start + length], source.narrow.stored
            )
        run_all(jobs, nbytes_in_all)
        return *paths, Choice("widen", "integers were stored in a narrower type", nbytes_in_all)
