"""`streamq export` and `streamq import`, with their progress on a terminal."""

from __future__ import annotations

import asyncio
import contextlib
import mmap
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import click
import torch
from rich import progress as bars

from streamq import Client
from streamq.cli.look.peek import tag_filter
from streamq.cli.look.source import Source
from streamq.client.archive.imports import survey
from streamq.client.archive.samples import Progress
from streamq.errors import UsageError
from streamq.protocol import messages as p
from streamq.terminal import console
from streamq.tiers.pages import advise

_STOPS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP


class _Unneeded:
    @staticmethod
    def find_spec(name: str, *_: object) -> None:
        if name in ("pandas", "pyarrow._azurefs", "pyarrow._gcsfs", "pyarrow._hdfs", "pyarrow._s3fs"):
            raise ModuleNotFoundError(f"this command does without {name}", name=name)


@contextlib.contextmanager
def travelling_light() -> Iterator[None]:
    """pyarrow would load pandas and the clients of cloud storage for nothing, and its own allocator hoards memory."""
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    sys.meta_path.insert(0, _Unneeded)
    try:
        yield
    finally:
        sys.meta_path.remove(_Unneeded)


@contextlib.contextmanager
def _progress(verb: str, client: Client, notice: str = "") -> Iterator[Progress]:
    """The `notice` comes once the work has begun."""

    def show(done: int, total: int | None) -> None:
        nonlocal notice
        if notice:
            out.print(notice)
            notice = ""
        bar.update(task, completed=done, total=total)
        if (link := client._channel.link).attached:  # or the engine's pages that were touched would count as ours
            with contextlib.suppress(OSError):
                advise(link.arena.writable, mmap.MADV_DONTNEED)

    columns = bars.TextColumn(verb), bars.BarColumn(), bars.MofNCompleteColumn(), bars.TimeElapsedColumn()
    out = console(stderr=True)
    with bars.Progress(*columns, console=out, transient=True, disable=not out.is_terminal) as bar:
        task = bar.add_task(verb, total=None)
        yield show


async def export_stream(
    source: Source, name: str, file: str, fields: list[str] | None, tags: Sequence[tuple[str, str]], follow: bool
) -> None:
    """A signal ends a recording in good order. A second one, or one to a plain export, cancels."""
    stop, task = asyncio.Event(), asyncio.current_task()
    assert task is not None
    for number in _STOPS:
        if signal.getsignal(number) is not signal.SIG_IGN:
            asyncio.get_running_loop().add_signal_handler(
                number, lambda: stop.set() if follow and not stop.is_set() else task.cancel()
            )
    try:
        async with source.client(name) as client:
            stream = await client.stream(name, create=False)
            notice = f"Recording {name!r} until it ends, or Ctrl-C." * follow
            with _progress("Recording" if follow else "Exporting", client, notice) as progress:
                options: dict[str, Any] = {"follow": True, "stop": stop} if follow else {}
                count = await stream.export(file, fields, where=tag_filter(tags), progress=progress, **options)
    except asyncio.CancelledError:
        raise click.Abort from None
    click.echo(f"Exported {count:,} samples to {file!r}.")


async def import_stream(
    source: Source, name: str, file: str, dtypes: dict[str, str], finish: bool, options: dict[str, Any]
) -> None:
    schema = {field: getattr(torch, dtype.removeprefix("torch."), None) for field, dtype in dtypes.items()}
    if wrong := [dtypes[field] for field, dtype in schema.items() if not isinstance(dtype, torch.dtype)]:
        raise UsageError(f"--dtype takes a torch dtype, such as int32 or float32, not {wrong[0]!r}")
    *_, loose = survey(Path(file))
    async with source.client(name, allow_pickle=options["allow_pickle"]) as client:
        if loose and name not in source.streams():  # a partition's rows may differ in type
            await client._open(p.Attach(0, name, loose=loose))
        stream = await client.stream(name, schema=schema or None)  # type: ignore[arg-type]
        with _progress("Importing", client) as progress:
            count = await stream.import_from(file, progress=progress, **options)
        if finish:
            await stream.finish()
    click.echo(f"Imported {count:,} samples into stream {name!r}.")
