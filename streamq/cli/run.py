"""`streamq run`."""

from __future__ import annotations

import os

import click

import streamq


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--message-queue", is_flag=True, help="Also replace the MessageQueue of veRL's fully_async_policy.")
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def run(message_queue: bool, command: tuple[str, ...]) -> None:
    """Run a command on streamq in place of TransferQueue.

    In the command and in all its Ray workers, `import transfer_queue` gives streamq's drop-in:

    streamq run -- python -m verl.trainer.main_ppo ...
    """
    from streamq.compat import switch

    environment = {**os.environ, **switch.environment(command, os.environ, message_queue)}
    what = "transfer_queue and veRL's MessageQueue are" if message_queue else "transfer_queue is"
    click.echo(f"streamq: {what} served by streamq {streamq.__version__}, here and in every Ray worker", err=True)
    try:
        os.execvpe(command[0], command, environment)
    except (OSError, ValueError) as error:
        click.echo(f"Error: cannot run {command[0]!r}: {getattr(error, 'strerror', error)}", err=True)
        raise SystemExit(127 if isinstance(error, FileNotFoundError) else 126) from None
