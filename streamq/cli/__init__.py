"""The `streamq` command. Each subcommand imports what it needs, so that `serve` never loads torch."""

from __future__ import annotations

import json
import logging
from typing import Any, TextIO

import anyio
import click

import streamq
from streamq.address import default_address
from streamq.cli.run import run as run_switched
from streamq.sizes import format_size


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except streamq.StreamqError as error:
            raise click.ClickException(str(error)) from error


@click.group(cls=_Commands)
@click.version_option(streamq.__version__, prog_name="streamq")
def main() -> None:
    """A streaming data engine for RL post-training."""
    logging.basicConfig(format="streamq: %(message)s")


main.add_command(run_switched)


@main.command()
@click.option("--memory", metavar="SIZE", help="The DRAM budget, such as 4GiB.  [default: a quarter of the host's]")
@click.option("--spill-dir", metavar="DIR", help="Where to put what does not fit in memory.")
@click.option("--spill-limit", metavar="SIZE", help="The most to spill.  [default: 90% of the free space]")
@click.option("--data-dir", metavar="DIR", help="Where durable streams are kept.")
@click.option("--listen", metavar="ADDRESS", help="ipc://@name, ipc:///path/to/socket or tcp://host:port.")
@click.option("--join", metavar="ADDRESS", help="Be a store of the engine at this tcp:// address.")
@click.option("--token", help="For TCP. Other users can see a command line, so prefer --token-file or STREAMQ_TOKEN.")
@click.option("--token-file", type=click.File(encoding="utf-8-sig"), help="A file that holds the token.")
@click.option("--node-name", metavar="NAME", help="In stats and errors.  [default: host:port]")
@click.option("--bulk-port", type=int, metavar="PORT", help="For payload.  [default: any free one]")
@click.option("--node-timeout", type=float, metavar="SECONDS", help="Until a silent peer is lost.  [default: 10]")
@click.option("--fabric", metavar="KIND", help="Open memory to rdma, ascend or tcp by Mooncake, with no credentials.")
def serve(token_file: TextIO | None, **options: Any) -> None:
    """Run an engine, or a store that joins one, until it is interrupted."""
    from streamq.engine import server
    from streamq.engine.options import EngineOptions

    if token_file is not None:
        options["token"] = token_file.read().strip()
    if options["join"] is None:
        options["listen"] = options["listen"] or default_address()
    engine = EngineOptions.parse(**options)
    verb, memory = "is serving at" if engine.join is None else "has joined", format_size(engine.memory_bytes)
    anyio.run(server.serve, engine, lambda up: click.echo(f"streamq {verb} {up.address} with {memory} of memory"))


@main.command()
@click.argument("path")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def inspect(path: str, as_json: bool) -> None:
    """Describe and verify a checkpoint or a data directory. Exits with 1 if it is damaged."""
    from streamq.cli.inspection import describe
    from streamq.engine.journal.inspection import inspect_directory

    report = inspect_directory(path)
    click.echo(json.dumps(report, indent=2) if as_json else "\n".join(describe(path, report)))
    raise SystemExit(0 if report["intact"] else 1)


@main.command()
@click.option("--verify", is_flag=True, help="Move checked data over each path. Exits with 1 if one fails.")
@click.option("--device", multiple=True, metavar="CARD", help="A card to try; repeatable.  [default: the first two]")
def doctor(verify: bool, device: tuple[str, ...]) -> None:
    """List this machine's devices, limits and paths, with the remedy for each gap."""
    try:
        from streamq.devices import list_devices, open_device
    except (ImportError, OSError, RuntimeError) as error:  # as with a vendor's plug-in that lacks its toolkit
        raise click.ClickException(f"torch cannot be imported: {error} ({error.__cause__})") from error
    from streamq.cli.doctor import report
    from streamq.cli.verify import verify_paths

    cards = list(dict.fromkeys(map(open_device, device))) or list_devices()[:2]
    for line in report(cards):
        click.echo(line)
    if verify and not verify_paths(cards):
        raise SystemExit(1)


@main.command("demo")
@click.option("--steps", type=click.IntRange(min=1), help="How many optimiser steps to take.")
def run_demo(steps: int | None) -> None:
    """Train a tiny policy with GRPO, across processes."""
    from streamq.cli.demo import run

    run() if steps is None else run(steps)
