"""`streamq bench cluster`."""

import argparse
import asyncio
import os
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, nullcontext
from pathlib import Path

from streamq.bench import accelerator, report, runner, sandbox
from streamq.bench.cluster import ends, hosts, transfers
from streamq.bench.cluster.crowd import crowd
from streamq.bench.results import Figure, Run, Settings
from streamq.bench.systems import SYSTEMS

_WORKLOADS = [*transfers.WORKLOADS, "crowd"]
_METHODS = {
    "far_roundtrip": "The writer is on the far host, beside the servers, so only the read crosses the link.",
    "far_read_cpu": "Processor time of the reader, the nodes and their kernel calls, on both hosts together.",
    "near_roundtrip": "The writer is the reader, on the near host, so the put and the read both cross the link.",
}


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="streamq bench cluster", description="Time streamq across two hosts.")
    add = parser.add_argument
    add("--workloads", nargs="+", choices=_WORKLOADS, default=_WORKLOADS)
    add("--systems", nargs="+", choices=ends.LABELS, default=list(ends.LABELS))
    add("--writer", nargs="+", choices=["far", "near"], default=["far"], help="its host; near has no streamq store")
    add("--remote", metavar="IP", help="a host that runs `streamq bench far`; by default, a network namespace")
    add("--path", choices=["tcp", "fabric"], default="tcp", help="how streamq reads")
    add("--fabric", metavar="KIND", default="rdma", help="for --path fabric: rdma, ascend or tcp")
    add("--device", type=accelerator.present, default="cpu", help="where round trips land, such as npu:0 or cuda:0")
    add("--clients", type=int, default=8192, help="in the crowd")
    add("--stores", type=int, nargs="+", default=[64], help="that the crowd is spread over; 0 for none")
    add("--quick", action="store_true", help="fewer repeats")
    add("--json", type=Path, metavar="FILE", help="also write the figures, hardware and versions here")
    add("--sandboxed", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args(arguments)
    if args.json and not args.json.parent.is_dir():
        parser.error(f"--json: there is no directory {args.json.parent}")
    if args.clients < 1 or min(args.stores) < 0:
        parser.error("--clients must be 1 or more, and --stores 0 or more")
    if args.remote and not os.environ.get("STREAMQ_TOKEN"):
        parser.error("--remote: set STREAMQ_TOKEN, to the same secret as on that host")
    if not (args.remote or args.sandboxed):
        if not (prefix := sandbox.command_prefix()):
            parser.error("two namespaces take `unshare`, `ip`, and root or user namespaces: or give --remote")
        return _in_sandbox(prefix, arguments)
    settings = Settings(args.quick, tempfile.gettempdir(), args.device, None)
    run, start = runner.new_run(settings), time.monotonic()
    run.methods = _METHODS
    run.left_out = {
        name: why for name in args.systems if name in SYSTEMS and (why := runner.why_not(SYSTEMS[name], True))
    }
    args.systems = [name for name in args.systems if name not in run.left_out]
    with nullcontext(args.remote) if args.remote else hosts.far_namespace() as address:
        asyncio.run(_measure(args, address, run))
    run.elapsed_s = round(time.monotonic() - start, 1)
    report.publish(run, args.json)
    return 0


def _in_sandbox(prefix: list[str], arguments: list[str]) -> int:
    with tempfile.TemporaryDirectory(prefix="sqb") as scratch:
        environment = runner.environment() | {"STREAMQ_TOKEN": secrets.token_hex(16), "TMPDIR": scratch}
        command = [*prefix, sys.executable, "-m", "streamq", "bench", "cluster", "--sandboxed", *arguments]
        return subprocess.run(command, env=environment).returncode


async def _measure(args: argparse.Namespace, address: str, run: Run) -> None:
    accelerator.select(args.device)
    chosen = [name for name in args.workloads if name != "crowd"]
    for writer in args.writer if chosen else []:
        options = ends.Options(args.device, args.fabric if args.path == "fabric" else None, writer == "far")
        async with AsyncExitStack() as stack:
            pairs = await transfers.open_pairs(stack, address, args.systems, options, writer == "near")
            for workload in chosen:
                print(f"{workload}, written on the {writer} host", file=sys.stderr)
                await _collect(run, transfers.WORKLOADS[workload](pairs, writer, args.quick))
    for stores in args.stores if "crowd" in args.workloads else []:
        print(f"crowd, {stores} stores", file=sys.stderr)
        await _collect(run, crowd(address, args.clients, stores, args.quick))


async def _collect(run: Run, figures: AsyncIterator[Figure]) -> None:
    async for figure in figures:
        print(f"  {figure.workload}, {figure.case}: {figure.system}: {figure.value:.4g} {figure.unit}", file=sys.stderr)
        run.figures.append(figure)
