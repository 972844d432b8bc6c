"""The command: prepares the inputs, runs the job, and shows its reward."""

import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import click

from . import job
from .results import REWARD, Results, differences, training_metrics
from .variants import INCOMPATIBLE, VARIANTS, repeats

_OUTPUT = Path(__file__).parents[2] / "build" / "verl-demo"
_VARIANTS_HELP = "\b\nVariants, which may be combined:\n" + "\n".join(
    f"  {name:16}{variant.about}" for name, variant in VARIANTS.items()
)


@click.command(epilog=_VARIANTS_HELP)
@click.argument("words", nargs=-1, metavar="[VARIANT]... [SETTING=VALUE]...")
@click.option("--compare", is_flag=True, help="Run the job on TransferQueue too, and compare the results.")
@click.option("--steps", type=click.IntRange(min=1), default=8, show_default=True, help="The step to train up to.")
@click.option(
    "--resume",
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
    help="Start from an earlier run's checkpoints/global_step_N. Give the same variants.",
)
@click.option(
    "--output",
    type=click.Path(file_okay=False, resolve_path=True, path_type=Path),
    default=_OUTPUT,
    help="Each run makes a new folder in this one.  [default: build/verl-demo]",
)
def main(words: tuple[str, ...], compare: bool, steps: int, resume: Path | None, output: Path) -> None:
    """Train a tiny model to reply with digits, with veRL's own main_ppo on streamq. Settings go to veRL."""
    names = _variants([word for word in words if "=" not in word])
    overrides = [f"trainer.total_training_steps={steps}", *_resuming(resume, steps, compare)]
    overrides += [word for word in words if "=" in word]
    try:
        output.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=output))
    except OSError as error:
        raise click.ClickException(f"cannot write in {output}: {error.strerror}. Give another --output") from None

    click.echo("Making a tiny model with random weights, and its prompts")
    from .prepare import prepare  # here, because it takes seconds to import

    prepare(folder, names)
    ours = _train("streamq", folder, names, overrides)
    _show_evidence(ours, names)
    if compare:
        _compare(ours, _train("TransferQueue", folder, names, overrides), names)


def _variants(names: list[str]) -> list[str]:
    if unknown := [name for name in names if name not in VARIANTS]:
        raise click.UsageError(f"there is no variant {unknown[0]!r}: choose from {', '.join(VARIANTS)}")
    for one, other in INCOMPATIBLE:
        if one in names and other in names:
            raise click.UsageError(f"{one} and {other} cannot be combined: run them one at a time")
    return list(dict.fromkeys(names))


def _resuming(checkpoint: Path | None, steps: int, compare: bool) -> list[str]:
    if checkpoint is None:
        return []
    saved_at = checkpoint.name.removeprefix("global_step_")
    if not saved_at.isdecimal():
        raise click.UsageError("--resume takes a folder such as streamq/checkpoints/global_step_4")
    if int(saved_at) >= steps:
        raise click.UsageError(f"that checkpoint is of step {saved_at}: give more --steps than that")
    if compare:
        raise click.UsageError("TransferQueue cannot resume from streamq's checkpoint: leave out --compare")
    return ["trainer.resume_mode=resume_path", f"trainer.resume_from_path={job.for_hydra(checkpoint)}"]


def _train(system: str, folder: Path, names: Sequence[str], overrides: Sequence[str]) -> Results:
    run, shown = Results(folder / system.lower()), 0
    click.echo(f"\nveRL's main_ppo on {system}. It takes a minute or two to start.\nLog: {run.log}")
    with job.started(run, folder, names, overrides, on_streamq=system == "streamq") as process:
        status = None
        while status is None:
            time.sleep(0.5)
            status = process.poll()
            for step, metrics in run.metrics().items():
                if step > shown and REWARD in metrics:
                    shown, reward = step, metrics[REWARD]
                    click.echo(f"  step {step:2}  reward {reward:.3f}  {'#' * round(50 * reward)}")
    if status:
        raise click.ClickException(f"veRL failed with status {status}:\n{run.cause_of_failure()}\nSee {run.log}")
    if rewards := run.series(REWARD):
        click.echo(f"The reward (the share of digits in a reply) went from {rewards[0]:.3f} to {rewards[-1]:.3f}")
    return run


def _show_evidence(run: Results, names: Sequence[str]) -> None:
    if not run.witnessed():  # the user's settings have turned checkpoints off
        return
    for name in names:
        used, figures = VARIANTS[name].evidence(run)
        if not used:
            raise click.ClickException(f"the run did not exercise {name}: {figures}")
        click.echo(f"{name}: {figures}")


def _compare(ours: Results, theirs: Results, names: Sequence[str]) -> None:
    if not repeats(names):
        click.echo("\nIn this variant timing decides which samples a step gets, so no two runs are the same")
    elif found := differences(ours, theirs):
        raise click.ClickException("the two systems differ in:\n  " + "\n  ".join(found[:20]))
    else:
        replies, metrics = len(ours.replies()), len(training_metrics(ours))
        click.echo(f"\nBoth systems gave the same {replies} replies and {metrics} metrics")


if __name__ == "__main__":
    main(prog_name="scripts/verl-demo")
