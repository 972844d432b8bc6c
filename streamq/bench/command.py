"""`streamq bench`."""

import argparse
import importlib.util
import sys
import tempfile
from pathlib import Path

from streamq.bench import accelerator, report, runner
from streamq.bench.results import Run, Settings
from streamq.bench.systems import SYSTEMS
from streamq.bench.workloads import FAMILIES, WORKLOADS


def main(arguments: list[str]) -> int:
    """Exits with 1 if a system failed or gave a wrong result. A missed target is only reported."""
    parser = argparse.ArgumentParser(
        prog="streamq bench",
        description="Time streamq beside whichever peers are installed, on whichever device is present.",
        epilog="`streamq bench cluster` times two hosts, and `streamq bench control` the control socket.",
    )
    add = parser.add_argument
    add("--workloads", nargs="+", choices=[*FAMILIES, *WORKLOADS], default=["host", "samples", "device"])
    add("--systems", nargs="+", choices=SYSTEMS, default=list(SYSTEMS))
    add("--quick", action="store_true", help="fewer repeats and less data")
    add("--directory", type=Path, default=Path(tempfile.gettempdir()), help="on the disk to measure; needs 5 GiB")
    add("--device", type=accelerator.present, help="such as npu:0 or cuda:0; by default the first that is present")
    add("--source-device", type=accelerator.present, help="the producer's card in p2p; by default --device")
    add("--json", type=Path, metavar="FILE", help="also write the figures, hardware and versions here")
    add("--charts", type=Path, metavar="DIR", default=Path(), help="where to draw the charts; by default, here")
    args = parser.parse_args(arguments)
    folders = {"--json": args.json and args.json.parent, "--directory": args.directory, "--charts": args.charts}
    for flag, folder in folders.items():
        if folder and not folder.is_dir():
            parser.error(f"{flag}: there is no directory {folder}")
    workloads = [workload for name in args.workloads for workload in FAMILIES.get(name, [name])]
    device = args.device or accelerator.find("npu:0", "cuda:0")
    settings = Settings(args.quick, str(args.directory.resolve()), device, args.source_device or device)
    run = runner.run(args.systems, workloads, settings)
    report.publish(run, args.json)
    if any(figure.workload in ("roundtrip", *FAMILIES["samples"]) for figure in run.figures):
        _draw(run, args.charts)
    return 1 if run.failures or not run.figures else 0


def _draw(run: Run, directory: Path) -> None:
    if importlib.util.find_spec("matplotlib") is None:
        print("No charts were drawn: install matplotlib, or streamq's `bench` extra.", file=sys.stderr)
        return
    from streamq.bench import charts

    for path in charts.draw(run, directory):
        print(f"Drew {path}", file=sys.stderr)
