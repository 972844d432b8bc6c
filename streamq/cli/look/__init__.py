"""`streamq ls`, `peek`, `export`, `import` and `rm`. Each imports what it needs, so `ls` and `rm` load no torch."""

from __future__ import annotations

import asyncio
import contextlib
import json
import sys
from collections.abc import Callable
from typing import Any

import click

from streamq.cli.flags import option_flags, timeout_flag

Command = Callable[..., None]


def _engine_flags(command: Command) -> Command:
    command = timeout_flag(option_flags("token", "token_file")(command))
    return click.option("--address", metavar="ADDRESS", help="The engine's.  [default: as for top]")(command)


def _source_flags(command: Command) -> Command:
    help = "A checkpoint, in place of an engine."
    return click.option("--checkpoint", metavar="DIR", help=help)(_engine_flags(command))


def _pairs(_context: click.Context, option: click.Parameter, given: tuple[str, ...]) -> list[tuple[str, str]]:
    if wrong := [text for text in given if "=" not in text[1:]]:
        raise click.BadParameter(f"{wrong[0]!r} is not {option.metavar}")
    return [text.partition("=")[::2] for text in given]


def _sample_flags(command: Command) -> Command:
    help = "Only samples with this tag; repeatable. Values of one tag are alternatives."
    command = click.option("--tag", "tags", multiple=True, callback=_pairs, metavar="NAME=VALUE", help=help)(command)
    help = "Only this field; repeatable."
    return click.option("-f", "--field", "fields", multiple=True, metavar="NAME", help=help)(command)


@click.command()
@click.argument("where", metavar="[ADDRESS|CHECKPOINT]", required=False)
@click.option("--json", "as_json", is_flag=True, help="Print each stream's counters, as JSON.")
@_source_flags
def ls(where: str | None, as_json: bool, **flags: Any) -> None:
    """List the streams, and the drop-in's partitions."""
    from streamq.cli.look.source import Source
    from streamq.cli.view import listing
    from streamq.terminal import console

    if where is not None:
        flags["address" if "://" in where else "checkpoint"] = where
    streams = Source(**flags).streams()
    click.echo(json.dumps(streams, indent=2)) if as_json else console().print(listing(streams))


@click.command()
@click.argument("stream")
@click.argument("key", required=False)
@_sample_flags
@click.option("-n", "--limit", type=click.IntRange(min=1), default=20, help="Samples to show.  [default: 20]")
@click.option("--newest", is_flag=True, help="Show the newest samples, not the oldest.")
@click.option("--full", is_flag=True, help="With KEY, show long values whole.")
@click.option("--tokenizer", metavar="NAME", help="Decode token ids: a folder with tokenizer.json, or a hub's name.")
@click.option("--histogram", metavar="NAME", help="Draw a numeric field or tag, over all the samples.")
@_source_flags
def peek(
    stream: str, key: str | None, fields: tuple[str, ...], tags: Any, limit: int, newest: bool, full: bool,
    tokenizer: str | None, histogram: str | None, **flags: Any,
) -> None:  # fmt: skip
    """Show a table of samples, or the one with KEY. It has no effect on any task."""
    from streamq.cli.look.source import Source

    if key is not None and histogram is not None:
        raise click.UsageError("a histogram is of all the samples: leave out KEY")
    name = (source := Source(**flags)).resolve(stream)
    from streamq.cli.look.peek import Peek
    from streamq.cli.look.tokens import Decoder

    view = Peek(source, name, list(fields) or None, tags, Decoder(tokenizer))
    if histogram is not None:
        asyncio.run(view.histogram(histogram))
    else:
        asyncio.run(view.table(limit, newest) if key is None else view.sample(key, full))


@click.command()
@click.argument("stream")
@click.argument("file")
@_sample_flags
@click.option("--follow", is_flag=True, help="Record samples as they leave the stream, into the folder FILE.")
@_source_flags
def export(stream: str, file: str, fields: tuple[str, ...], tags: Any, follow: bool, **flags: Any) -> None:
    """Write a stream's samples to a Parquet file. It has no effect on any task.

    With --follow it goes on until the stream ends, or Ctrl-C, and then adds the samples that are still there.
    """
    from streamq.cli.look.source import Source

    if follow and flags["checkpoint"]:
        raise click.UsageError("a checkpoint does not change: leave out --follow")
    name = (source := Source(**flags)).resolve(stream, wait=follow)
    from streamq.cli.look.transfer import export_stream, travelling_light

    with travelling_light():
        asyncio.run(export_stream(source, name, file, list(fields) or None, tags, follow))


@click.command("import")
@click.argument("stream")
@click.argument("file")
@click.option("--key", metavar="COLUMN", help="Of keys.  [default: key, or else the file's name and the row]")
@click.option("--version", metavar="COLUMN", help="Of policy versions.  [default: version]")
@click.option("--tag", "tags", multiple=True, metavar="COLUMN", help="To be a tag too; repeatable.")
@click.option("--dtype", "dtypes", multiple=True, callback=_pairs, metavar="FIELD=DTYPE", help="Make it tensors.")
@click.option("--skip-dropped", is_flag=True, help="Leave out the samples that a task had dropped.")
@click.option("--allow-pickle", is_flag=True, help="Unpickle values, which runs code from the file.")
@click.option("--finish", is_flag=True, help="Then finish the stream, so that its consumers end.")
@_engine_flags
def import_(stream: str, file: str, dtypes: Any, finish: bool, **flags: Any) -> None:
    """Put the samples of a Parquet or JSON Lines file, or of a folder of them. A full engine holds it back."""
    from streamq.cli.look.source import Source

    options = {name: flags.pop(name) for name in ("key", "version", "tags", "skip_dropped", "allow_pickle")}
    name = (source := Source(checkpoint=None, **flags)).resolve(stream, create=True)
    from streamq.cli.look.transfer import import_stream, travelling_light

    with contextlib.nullcontext() if options["allow_pickle"] else travelling_light():  # a pickle may hold a DataFrame
        asyncio.run(import_stream(source, name, file, dict(dtypes), finish, options))


@click.command()
@click.argument("stream")
@click.option("-y", "--yes", is_flag=True, help="Do not ask first.")
@_source_flags
def rm(stream: str, yes: bool, **flags: Any) -> None:
    """Delete a stream and all its samples, after asking."""
    from streamq.cli.look.source import Source

    name = (source := Source(**flags)).resolve(stream)
    counts = source.streams()[name]
    consumers = sum(task["consumers"] for task in counts["tasks"].values())
    what = f"stream {name!r} {source.where}, with {counts['samples']:,} samples"
    if not yes:
        try:
            yes = click.confirm(f"Delete {what}{f' and {consumers} open consumers' * bool(consumers)}?", err=True)
        except click.Abort:
            click.echo(err=True)
    if not yes:
        raise click.ClickException("nothing was deleted" + ": --yes deletes without asking" * (not sys.stdin.isatty()))
    source.remove(name)
    click.echo(f"Deleted {what}.")


COMMANDS = [ls, peek, export, import_, rm]
