"""The command line."""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks import accelerator, report, runner, sandbox
from benchmarks.results import Settings
from benchmarks.systems import SYSTEMS
from benchmarks.workloads import FAMILIES, WORKLOADS


def main() -> int:
    """Exits with 1 if a system failed or gave a wrong result. A missed target is only reported."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Time streamq beside its peers.")
    parser.add_argument("--workloads", nargs="+", choices=[*FAMILIES, *WORKLOADS], default=list(WORKLOADS))
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=list(SYSTEMS))
    parser.add_argument("--quick", action="store_true", help="fewer repeats and less data")
    parser.add_argument(
        "--directory", type=Path, default=Path(tempfile.gettempdir()), help="on the disk to measure; needs 5 GiB"
    )
    parser.add_argument(
        "--device", type=accelerator.named, help="such as npu:0 or cuda:0; by default the first that is present"
    )
    parser.add_argument(
        "--source-device", type=accelerator.named, help="the producer's card in p2p; by default --device"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures, hardware and versions here")
    args = parser.parse_args()
    if args.json and not args.json.parent.is_dir():
        parser.error(f"--json: there is no directory {args.json.parent}")
    if not args.directory.is_dir():
        parser.error(f"--directory: there is no directory {args.directory}")
    if args.source_device and not accelerator.find(args.source_device):
        parser.error(f"--source-device: there is no {args.source_device}")
    workloads = [workload for name in args.workloads for workload in FAMILIES.get(name, [name])]
    device = accelerator.find(args.device)
    settings = Settings(args.quick, str(args.directory.resolve()), device, args.source_device or device)
    try:
        run = runner.run(args.systems, workloads, settings)
    except sandbox.NotIsolated as error:
        parser.error(str(error))
    report.publish(run, args.json)
    return 1 if run.failures else 0


if __name__ == "__main__":
    sys.exit(main())
