"""A stream as a torch `IterableDataset`. A batch is acknowledged once the trainer has used it, and no sooner.

A plain `DataLoader` with workers cannot say when that is, so it is refused: `StreamLoader` takes its place.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import inspect
import itertools
import multiprocessing
import os
import sys
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, Literal

from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from typing_extensions import Unpack

from streamq import sync
from streamq.config.arguments import ConnectOptions
from streamq.deadlines import Deadline
from streamq.errors import LeaseExpired, StreamqError, Timeout, UsageError
from streamq.inner.consuming import ConsumeOptions, check_name, check_names, finalizing, mark_used, run_ahead
from streamq.integrations.torch_lookahead import Lookahead
from streamq.threads import spawn

__all__ = ["StreamDataset", "StreamLoader"]

_IDLE_S = 0.02  # the longest that a worker with no batch keeps the others' from the trainer
_WORKER_PATIENCE_S = 60.0
_FIXED = ("dataset", "batch_size", "shuffle", "sampler", "batch_sampler", "collate_fn", "drop_last", "in_order")

_Event = tuple[Literal["batch", "idle", "error", "end"], int, int, Any]  # with a worker, a batch's number, a value
_Ack = Callable[[], None]


class _Pass:
    """One iteration. It stays open past the end of the stream for as long as it has unacknowledged batches."""

    def __init__(self, take: Callable[[], tuple[Any, _Ack] | None], close: Callable[[], None], manual: bool) -> None:
        self.close = close
        self._take = take
        self._manual = manual
        self._held: deque[_Ack] = deque()
        self._taken = 0
        self._lookahead = Lookahead()
        self._owner = os.getpid()
        self._ended = False

    def next(self) -> Any:
        if self._ended:
            raise StopIteration
        if not self._manual:
            self._ack_all_but(self._lookahead.unused(self._taken))
        if (taken := self._take()) is not None:
            self._held.append(taken[1])
            self._taken += 1
            return taken[0]
        self._ended = True
        if not self._manual and self._held and not self._lookahead.when_done(self._wrapper_ended):
            self._ack_all_but(0)
        self.ack(0)
        raise StopIteration

    def ack(self, count: int | None) -> None:
        if count is not None and not 0 <= count <= len(self._held):
            raise UsageError(f"ack({count}): {len(self._held)} batches are unacknowledged")
        for _ in range(len(self._held) if count is None else count):
            self._held.popleft()()
        if self._ended and not self._held:
            self.close()

    def dropped(self) -> None:
        if not self._ended and os.getpid() == self._owner:
            with finalizing():
                self.abandon()

    def abandon(self) -> None:
        self._ended = True
        self._held.clear()
        self.close()

    def _ack_all_but(self, count: int) -> None:
        while len(self._held) > count:
            with contextlib.suppress(LeaseExpired):  # as in `consume`: the batch is simply delivered again
                self._held.popleft()()

    def _wrapper_ended(self, used: bool) -> None:
        if os.getpid() == self._owner:
            with finalizing():
                try:
                    if used:
                        self._ack_all_but(0)
                finally:
                    self.abandon()


class _Iterator:
    """An error from the stream leaves it usable. Dropping it before the end gives back what is unacknowledged."""

    def __init__(self, current: _Pass) -> None:
        self._pass = current
        # Not `__del__`: in a cycle, the pipes' own finalizers could run first, and their descriptors be closed twice.
        weakref.finalize(self, current.dropped).atexit = False

    def __iter__(self) -> _Iterator:
        return self

    def __next__(self) -> Any:
        return self._pass.next()


class _Source:
    _pass: _Pass | None = None

    def ack(self, count: int | None = None) -> None:
        """Acknowledge the batches that were handed out so far, or the oldest `count` of them."""
        if self._pass is not None:
            self._pass.ack(count)

    def close(self) -> None:
        """End the iteration that is under way, and give back what is unacknowledged."""
        if self._pass is not None:
            self._pass.abandon()

    def _begin(self, take: Callable[[], tuple[Any, _Ack] | None], close: Callable[[], None], manual: bool) -> _Iterator:
        self._pass = _Pass(take, close, manual)
        return _Iterator(self._pass)


def _columns(batch: sync.Batch) -> dict[str, Any]:
    return {name: batch[name] for name in batch.fields}


class StreamDataset(_Source, IterableDataset[Any]):
    """Yields `transform(batch)`, by default a dict of the columns. Each iteration connects, and consumes to the end.

    Asking for the next batch acknowledges the one before, or an earlier one if a wrapper is reading ahead.
    With `ack="manual"`, only `ack()` does.
    `connect` holds options for `streamq.connect`, and the other options are those of `consume`.
    """

    def __init__(
        self,
        stream: str,
        fields: Iterable[str],
        *,
        address: str | None = None,
        connect: ConnectOptions | None = None,
        transform: Callable[[sync.Batch], Any] = _columns,
        **options: Unpack[ConsumeOptions],
    ) -> None:
        if (ack := options.get("ack", "auto")) not in ("auto", "manual"):
            raise UsageError(f"ack must be 'auto' or 'manual', not {ack!r}")
        self._stream = check_name(stream, "stream name")
        self._fields = check_names(fields, "field name", unique=True)
        self._address = address
        self._connect: ConnectOptions = connect or {}
        self._transform = transform
        self._manual = ack == "manual"
        self._options: ConsumeOptions = {**options, "ack": "manual"}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_pass": None}

    def __iter__(self) -> Iterator[Any]:
        if get_worker_info() is not None:
            raise UsageError(
                "a DataLoader's worker runs ahead of the trainer, and would acknowledge batches that were never used: "
                "use streamq.integrations.torch.StreamLoader(dataset, num_workers=...)"
            )
        if getattr(sys._getframe(1).f_locals.get("self"), "auto_collation", False):  # a DataLoader's fetcher
            raise UsageError("this dataset yields whole batches: give the DataLoader batch_size=None")
        self.close()
        stack = contextlib.ExitStack()
        return self._begin(partial(self._take, stack.enter_context(self._open())), stack.close, self._manual)

    @contextlib.contextmanager
    def _open(self) -> Iterator[sync.BatchStream]:
        with (
            sync.connect(self._address, **self._connect) as sq,
            sq.stream(self._stream).consume(self._fields, **self._options) as batches,
        ):
            yield batches

    def _take(self, batches: sync.BatchStream) -> tuple[Any, _Ack] | None:
        if (batch := next(batches, None)) is None:
            return None
        try:
            return self._transform(batch), batch.ack
        except BaseException:
            batch.retry()
            raise


class StreamLoader(_Source):
    """Runs a `StreamDataset`, with its transform, in a `DataLoader`'s workers. The options are the DataLoader's.

    The workers hold their batches until the trainer has used them. Batches come in the order that they are ready.
    """

    def __init__(self, dataset: StreamDataset, *, num_workers: int = 1, **options: Any) -> None:
        if not isinstance(dataset, StreamDataset):
            raise UsageError(f"a StreamLoader takes a StreamDataset, not a {type(dataset).__qualname__}")
        if fixed := [name for name in (*_FIXED, "persistent_workers") if options.pop(name, None)]:
            raise UsageError(f"a StreamLoader takes no {fixed[0]}=: the stream forms the batches, once per iteration")
        if num_workers > 1 and any(map(dataset._options.get, ("world_size", "replica_size", "cp_size"))):
            raise UsageError("a rank is one consumer, and each worker would be another: use num_workers=1")
        if num_workers < 1:
            raise UsageError("a StreamLoader needs a worker: with none, iterate over the dataset itself")
        if any(dataset._options.get(name) is not None for name in ("into", "device")):
            raise UsageError("a worker cannot land batches in this process's slots: iterate over the dataset itself")
        if "in_order" in inspect.signature(DataLoader.__init__).parameters:  # from torch 2.6
            options["in_order"] = False
        self.dataset = dataset
        self._options = {**options, "num_workers": num_workers, "batch_size": None, "collate_fn": _unchanged}

    def __iter__(self) -> Iterator[Any]:
        self.close()
        crew = _Crew(self.dataset, self._options)
        return self._begin(crew.take, crew.close, self.dataset._manual)


def _unchanged(event: _Event) -> _Event:
    return event


class _Crew:
    """The trainer's side of the workers. Events come through the DataLoader, and acknowledgements go back by pipe."""

    def __init__(self, dataset: StreamDataset, options: dict[str, Any]) -> None:
        self._pipes, theirs = zip(*(multiprocessing.Pipe() for _ in range(options["num_workers"])), strict=True)
        self._timeout = dataset._options.get("timeout")
        self._working = set(range(len(theirs)))
        self._events: Any = iter(DataLoader(_Worker(dataset, theirs), **options))
        self._processes = list(self._events._workers)  # type: ignore[attr-defined]
        self._served: set[int] = set()
        for pipe in theirs:
            pipe.close()

    def take(self) -> tuple[Any, _Ack] | None:
        began = time.monotonic()
        while self._working:
            kind, worker, number, value = next(self._events, ("error", 0, 0, UsageError("the workers have failed")))
            if kind == "batch":
                self._served.add(worker)
                with contextlib.suppress(OSError):  # the DataLoader reports a dead worker
                    self._pipes[worker].send(("use", number))
                return value, partial(self._ack, worker, number)
            if kind == "end":
                self._working.discard(worker)
            elif kind == "error" and not self._is_early(value, time.monotonic() - began):
                raise value
        return None

    def close(self) -> None:
        events, self._events = self._events, None
        for worker in self._served:  # so that the engine hears which batches have cost an attempt
            with contextlib.suppress(EOFError, OSError):
                self._ask(worker, "stop", -1)
        if events is not None:
            events._shutdown_workers()  # or a traceback that refers to the iterator would keep the workers' leases
        for pipe in self._pipes:
            pipe.close()

    def _is_early(self, error: Exception, waited_s: float) -> bool:
        """A worker's wait may run out while the trainer is busy, or well fed by the others."""
        return isinstance(error, Timeout) and not error.keys and waited_s < (self._timeout or 0)

    def _ack(self, worker: int, number: int) -> None:
        try:
            error = self._ask(worker, "ack", number)
        except (EOFError, OSError):
            error = LeaseExpired(f"worker {worker} has died, so its batches will be delivered again")
        if error is not None:
            raise error

    def _ask(self, worker: int, order: str, number: int) -> Any:
        """Send an order and wait for the answer. A dead worker's pipe stays open, as the other workers inherited it."""
        pipe, deadline = self._pipes[worker], Deadline(_WORKER_PATIENCE_S)
        pipe.send((order, number))
        while deadline.left_s:
            if pipe.poll(_IDLE_S):
                answered, answer = pipe.recv()
                if answered == number:  # an earlier wait may have been interrupted
                    return answer
            elif not self._processes[worker].is_alive():
                break
        raise EOFError


class _Worker(IterableDataset[_Event]):
    """Runs in each worker, and yields "idle" events whenever it has no batch, even after the stream's end.

    A DataLoader may wait for each worker in turn, and it ends one whose iterator has finished, with its leases.
    """

    def __init__(self, dataset: StreamDataset, pipes: tuple[Connection, ...]) -> None:
        self._dataset = dataset
        self._pipes = pipes

    def __iter__(self) -> Iterator[_Event]:
        info, held = get_worker_info(), dict[int, sync.Batch]()
        assert info is not None
        spawn("acks", _obey, self._pipes[info.id], held)
        # The consumer closes first, which ends the thread's wait.
        with concurrent.futures.ThreadPoolExecutor(1) as thread, contextlib.ExitStack() as stack:
            try:
                batches = stack.enter_context(self._dataset._open())
            except StreamqError as error:
                yield "error", info.id, 0, error
            else:
                run_ahead(batches)
                yield from self._events(info.id, partial(thread.submit, next, batches, None), held)
            yield "end", info.id, 0, None
            while True:
                time.sleep(_IDLE_S)
                yield "idle", info.id, 0, None

    def _events(
        self, worker: int, ask: Callable[[], concurrent.futures.Future[Any]], held: dict[int, sync.Batch]
    ) -> Iterator[_Event]:
        for number in itertools.count():
            coming = ask()
            while not concurrent.futures.wait([coming], _IDLE_S).done:
                yield "idle", worker, 0, None
            if isinstance(error := coming.exception(), StreamqError):
                yield "error", worker, 0, error
            elif (batch := coming.result()) is None:
                return
            else:
                held[number] = batch
                mark_used(batch, used=True)  # a batch that breaks the transform must not come back for ever
                value = self._dataset._transform(batch)
                mark_used(batch, used=False)
                yield "batch", worker, number, value


def _obey(pipe: Connection, held: dict[int, sync.Batch]) -> None:
    with contextlib.suppress(EOFError, OSError):
        while True:
            order, number = pipe.recv()
            if order == "stop":
                pipe.send((number, None))
                return
            if order == "use":
                mark_used(held[number], used=True)
                continue
            try:
                held.pop(number).ack()
            except StreamqError as error:
                pipe.send((number, error))
            else:
                pipe.send((number, None))
