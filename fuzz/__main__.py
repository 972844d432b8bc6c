"""`python -m fuzz`. It goes on after a fault, and keeps the shortest input of each kind."""

import importlib
import os
import resource
import sys
import tempfile
import traceback
from pathlib import Path
from random import Random
from types import ModuleType

import atheris
import click

from fuzz.mutating import mutate
from fuzz.targets import TARGETS

_INPUT_BYTES_MAX = 16384
_INPUT_SECONDS_MAX = 10


@click.command(context_settings={"show_default": True})
@click.argument("target", type=click.Choice(TARGETS))
@click.option("--seconds", type=click.IntRange(min=1), default=90)
@click.option("--memory-mib", type=click.IntRange(min=256), default=512, help="On top of what the imports take.")
@click.option("--out", type=click.Path(file_okay=False, path_type=Path), help="For the corpus and the faults.")
def main(target: str, seconds: int, memory_mib: int, out: Path | None) -> None:
    """Fuzz one target. It exits with 1 if it finds a fault. With the same --out, it goes on from the last run."""
    out = (out or Path(tempfile.mkdtemp(prefix="streamq-fuzz-"))) / target
    corpus, faults = out / "corpus", out / "faults"
    for directory in (corpus, faults):
        directory.mkdir(parents=True, exist_ok=True)
    for old in faults.iterdir():  # it is found again at once, unless it has been mended
        old.unlink() if old.suffix == ".txt" else old.replace(corpus / old.name)
    if not (child := os.fork()):  # libFuzzer ends its process
        _fuzz(target, corpus, faults, seconds, memory_mib)
    status = os.waitpid(child, 0)[1]
    found = sorted(path for path in faults.iterdir() if path.suffix != ".txt")
    click.echo("\n".join([f"{len(found)} kinds of fault", *map(str, found)]))
    raise SystemExit(1 if found or status else 0)


def _fuzz(target: str, corpus: Path, faults: Path, seconds: int, memory_mib: int) -> None:
    module = _instrumented(target)
    from fuzz.judging import check, kind_of

    def run(data: bytes) -> None:
        try:
            check(module.run, data)
        except Exception as error:  # noqa: BLE001 - this is what is being looked for
            path = faults / kind_of(error)
            if not path.exists() or len(data) < path.stat().st_size:
                path.write_bytes(data)
                path.with_suffix(".txt").write_text(traceback.format_exc())

    def mutated(data: bytes, most: int, seed: int) -> bytes:
        chance = Random(seed)
        changed: bytes = atheris.Mutate(data, most) if chance.random() < 0.1 else mutate(data, chance)
        return changed[:most]

    for number, seed in enumerate(module.seeds()):
        (corpus / f"seed-{number}").write_bytes(seed)
    in_use = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_DATA, (in_use + (memory_mib << 20),) * 2)
    flags = {
        "max_total_time": seconds,
        "timeout": _INPUT_SECONDS_MAX,
        "mutate_depth": 2,  # more changes at once leave little that is not refused by the first check
        "max_len": _INPUT_BYTES_MAX,
        "artifact_prefix": f"{faults}/",
        "print_final_stats": 1,
    }
    atheris.Setup([sys.argv[0], str(corpus), *(f"-{k}={v}" for k, v in flags.items())], run, custom_mutator=mutated)
    atheris.Fuzz()


def _instrumented(target: str) -> ModuleType:
    with atheris.instrument_imports(include=["streamq"], enable_loader_override=False):
        return importlib.import_module(f"fuzz.targets.{target}")


if __name__ == "__main__":
    main()
