"""`streamq bench` hands its arguments to a benchmark's own command line, which imports torch."""

from __future__ import annotations

import importlib

import click

_MODULES = {"cluster": "cluster.command", "far": "cluster.far", "control": "control"}


@click.command(add_help_option=False, context_settings={"ignore_unknown_options": True})
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def bench(arguments: tuple[str, ...]) -> None:
    """Time streamq beside its peers, and draw the results."""
    named = _MODULES.get(arguments[0]) if arguments else None
    module = importlib.import_module(f"streamq.bench.{named or 'command'}")
    raise SystemExit(module.main(list(arguments[1:] if named else arguments)))
