"""`python -m soak`."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
import pytest

from soak.faults import KINDS
from soak.plan import Settings
from soak.rig import rigged
from soak.run import Run
from streamq.sizes import format_size

_POSITIVE = click.FloatRange(min=0, min_open=True)


@click.command(context_settings={"show_default": True})
@click.option("--seed", type=click.IntRange(min=0), default=0, help="Fixes the faults, their order and their lengths.")
@click.option("--minutes", type=_POSITIVE, default=1.0, help="How long to produce.")
@click.option("--rate", type=click.IntRange(min=100), default=6500, help="Samples a second, over all producers.")
@click.option("--faults-per-minute", type=click.FloatRange(min=0), default=12.0, help="As far as recovery allows.")
@click.option("--patience", type=_POSITIVE, default=90.0, help="Seconds with no progress that count as a hang.")
@click.option("--only", type=click.Choice(KINDS), multiple=True, help="Use only these faults; repeatable.")
@click.option("--plant", type=click.Choice(["loss", "byte", "splice"]), multiple=True, help="A defect to be caught.")
@click.option("--out", type=click.Path(file_okay=False, path_type=Path), help="For summary.json and the logs.")
def main(out: Path | None, **options: Any) -> None:
    """Run a cluster under faults, and account for every sample. It needs root, and exits with 1 on a violation."""
    out = (out or Path(tempfile.mkdtemp(prefix="streamq-soak-"))).absolute()
    out.mkdir(parents=True, exist_ok=True)
    click.echo(f"Follow it in {out / 'timeline.log'}")
    try:
        with rigged(Settings(**options), out) as rig, (out / "timeline.log").open("w") as timeline:
            summary = Run(rig, timeline).run()
    except pytest.skip.Exception as reason:  # how the tests' hosts say that this machine cannot have them
        raise click.UsageError(str(reason)) from None
    (out / "summary.json").write_text(json.dumps(summary, indent=2) + "\n")
    click.echo("\n".join(_describe(summary)))
    raise SystemExit(1 if summary["violations"] else 0)


def _describe(summary: dict[str, Any]) -> Iterator[str]:
    def listed(counts: dict[str, int]) -> str:
        return ", ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in counts.items()) or "none"

    sizes = f"{format_size(summary['bytes'])}, {format_size(summary['spilled_bytes'])} spilled"
    yield f"{summary['samples']:,} samples ({sizes}) in {summary['seconds']:g} s"
    for name, totals in summary["streams"].items():
        yield f"  {name}: {listed(totals)}"
    job = summary["job"]
    yield f"The job: {listed(job['counts'])}"
    yield f"  its samples, without those that a restore took back: {listed(job['samples'])}"
    yield f"  its drops: {listed(job['drops'])}"
    yield f"{sum(summary['faults'].values())} faults: {listed(summary['faults'])}"
    yield f"Errors that workers went on from: {listed(summary['errors'])}"
    yield f"Slowest recovery: {summary['slowest_recovery_s']:g} s"
    for name, life in sorted(summary["processes"].items()):
        changes = [f"{what} {early:g} to {life['late'][what]:g}" for what, early in life["early"].items()]
        yield f"  {name}, over {life['readings']} readings: {', '.join(changes)}"
    for violation in summary["violations"][:20]:
        yield f"VIOLATION, {violation['kind']}: {violation['detail']}"
    yield f"{len(summary['violations']) or 'No'} violations"


if __name__ == "__main__":
    main()
