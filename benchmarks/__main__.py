"""The command line."""

import argparse
import sys
from pathlib import Path

import msgspec

from benchmarks import report, runner, sandbox
from benchmarks.systems import SYSTEMS
from benchmarks.workloads import WORKLOADS


def main() -> int:
    """Exits with 1 if a system failed or gave a wrong result. A missed target is only reported."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Time streamq beside its peers.")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=list(SYSTEMS))
    parser.add_argument("--quick", action="store_true", help="fewer repeats and a shorter backlog")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures, hardware and versions here")
    args = parser.parse_args()
    if args.json and not args.json.parent.is_dir():
        parser.error(f"--json: there is no directory {args.json.parent}")
    try:
        run = runner.run(args.systems, args.workloads, args.quick)
    except sandbox.NotIsolated as error:
        parser.error(str(error))
    print(report.markdown(run))
    if args.json:
        document = {**msgspec.structs.asdict(run), "targets": report.targets(run.figures)}
        args.json.write_bytes(msgspec.json.format(msgspec.json.encode(document)) + b"\n")
    return 1 if run.failures else 0


if __name__ == "__main__":
    sys.exit(main())
