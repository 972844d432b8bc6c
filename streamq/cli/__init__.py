"""The `streamq` command. Each subcommand imports what it needs, so that `serve` never loads torch."""

from __future__ import annotations

import json
import logging
from pathlib import Path
from typing import Any

import anyio
import click

import streamq
from streamq.address import default_address
from streamq.cli.bench import bench
from streamq.cli.flags import option_flags, seconds, timeout_flag
from streamq.cli.look import COMMANDS
from streamq.cli.run import run as run_switched
from streamq.config.options import OPTIONS
from streamq.config.sources import configure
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


for command in bench, run_switched, *COMMANDS:
    main.add_command(command)


@main.command()
@option_flags(*OPTIONS)
def serve(**flags: Any) -> None:
    """Run an engine, or a store that joins one, until SIGINT or SIGTERM.

    A flag such as --spill-dir beats the variable STREAMQ_SPILL_DIR, which beats spill_dir in the file.
    """
    from streamq.engine.garbage import spare_survivors
    from streamq.engine.main import serve as run_engine
    from streamq.engine.output import never_block_on_output

    configuration = configure(**flags)
    if "join" not in configuration.values:
        configuration.values.setdefault("listen", default_address())
    engine = configuration.engine()
    never_block_on_output()
    if engine.join is None:
        spare_survivors()
    logging.basicConfig(format="%(asctime)s %(levelname)s streamq: %(message)s", level=engine.log_level, force=True)
    verb, memory = "is serving at" if engine.join is None else "has joined", format_size(engine.memory_bytes)
    anyio.run(run_engine, engine, lambda up: click.echo(f"streamq {verb} {up.address} with {memory} of memory"))


_stream = click.option("--stream", metavar="NAME", help="Show only this stream.")


@main.command()
@click.argument("address", required=False)
@click.option("--json", "as_json", is_flag=True, help="Print what sq.stats() gives, as JSON.")
@_stream
@timeout_flag
@option_flags("token", "token_file")
def stats(address: str | None, as_json: bool, stream: str | None, timeout: float, **flags: Any) -> None:
    """Print an engine's rates, backlog, waits and bottleneck."""
    from streamq.cli.probe import locate, narrowed
    from streamq.cli.view import describe
    from streamq.client.connection.link import ask_once
    from streamq.protocol.messages import Stats
    from streamq.terminal import console

    found, out = narrowed(ask_once(locate(address, timeout, **flags), Stats(1)), stream, required=True), console()
    click.echo(json.dumps(found, indent=2)) if as_json else out.print(describe(found, out.width))


@main.command()
@click.argument("address", required=False)
@click.option("--interval", default=1.0, callback=seconds, metavar="SECONDS", help="Between updates.  [default: 1]")
@_stream
@timeout_flag
@option_flags("token", "token_file")
def top(address: str | None, interval: float, stream: str | None, timeout: float, **flags: Any) -> None:
    """Watch an engine's rates, backlog, waits and bottleneck. q quits."""
    from streamq.cli.probe import locate
    from streamq.cli.top import top

    top(locate(address, timeout, **flags), interval, stream)


@main.command()
@click.argument("path")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def inspect(path: str, as_json: bool) -> None:
    """Describe and verify a checkpoint or a data directory. Exits with 1 if it is damaged."""
    from streamq.cli.inspection import describe
    from streamq.engine.durable.inspection import inspect_directory
    from streamq.terminal import console

    with console(stderr=True).status("Checking every byte"):
        report = inspect_directory(path)
    click.echo(json.dumps(report, indent=2) if as_json else "\n".join(describe(path, report)))
    raise SystemExit(0 if report["intact"] else 1)


@main.command()
@click.argument("path")
def repair(path: str) -> None:
    """Make a data directory with a damaged journal usable, without the changes from the damage on.

    Its files are kept as they were, in a folder inside it. In a cluster, so are each store's when it next joins.
    """
    from streamq.engine.durable.repair import repair_directory

    if (kept := repair_directory(path)) is None:
        click.echo("The journal needs no repair.")
    else:
        click.echo(
            f"The journal now ends before the damage. `streamq inspect` shows what is left.\n"
            f"The files as they were are in {kept!r}: delete that when you no longer need them."
        )


@main.command()
@click.option("--verify", is_flag=True, help="Move checked data over each path. Exits with 1 if one fails.")
@click.option("--device", multiple=True, metavar="CARD", help="A card to try; repeatable.  [default: the first two]")
@click.option("--fabric", metavar="KIND", help="With --verify, also try rdma or ascend. Mooncake listens meanwhile.")
@click.option("--deadline", type=click.FloatRange(0, 86400, min_open=True), default=300, help="Seconds for each check.")
@click.option(
    "--report",
    "path",
    type=click.Path(dir_okay=False),
    default="streamq-doctor.txt",
    show_default=True,
    help="Where --verify writes all that it prints.",
)
def doctor(verify: bool, device: tuple[str, ...], fabric: str | None, deadline: float, path: str) -> None:
    """Try an engine, then list this machine's devices, limits and paths, with the remedy for each gap."""
    try:
        from streamq.devices import list_devices, open_device
    except (ImportError, OSError, RuntimeError) as error:  # as with a vendor's plug-in that lacks its toolkit
        raise click.ClickException(f"torch cannot be imported: {error} ({error.__cause__})") from error
    from streamq.cli.doctor import report
    from streamq.cli.verify import verify_paths

    cards = list(dict.fromkeys(map(open_device, device))) or list_devices()[:2]
    printed = []

    def say(text: str, nl: bool = True) -> None:
        click.echo(text, nl=nl)
        printed.append(text + "\n" * nl)

    for line in report(cards):
        say(line)
    if not verify:
        return
    try:
        passed = verify_paths(cards, fabric, deadline, say)
    finally:
        try:
            Path(path).write_text("".join(printed), encoding="utf-8")
            click.echo(f"The report is in {path}.")
        except OSError as error:
            click.echo(f"The report cannot be written to {path} ({error.strerror}): give --report.", err=True)
    if not passed:
        raise SystemExit(1)


@main.command("demo")
@click.option("--steps", type=click.IntRange(min=1), default=150, help="How many optimiser steps to take.")
def run_demo(steps: int) -> None:
    """Train a tiny policy with GRPO, across processes."""
    from streamq.cli.demo import run

    run(steps)
