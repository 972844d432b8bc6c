"""Flags that several commands share."""

from __future__ import annotations

from collections.abc import Callable

import click

from streamq.config.options import OPTIONS


def option_flags(*names: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Flags for some of the options, and for the file of them."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        for name in reversed(names):
            option, flag = OPTIONS[name], f"--{name.replace('_', '-')}"
            help = option.help + (f"  [default: {option.default:g}]" if isinstance(option.default, float) else "")
            command = click.option(flag, type=option.from_text, metavar=option.form, help=help)(command)
        return click.option("--config", metavar="FILE", help="A TOML file of options.")(command)

    return decorate


def seconds(_context: click.Context, _option: click.Parameter, value: float) -> float:
    if not 0.05 <= value <= 3600:
        raise click.BadParameter(f"{value} is not from 0.05 to 3600 seconds")
    return value


timeout_flag = click.option(
    "--timeout", default=5.0, callback=seconds, metavar="SECONDS", help="For the engine's answer.  [default: 5]"
)
