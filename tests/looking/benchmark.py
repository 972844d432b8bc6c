"""Times `streamq export` and `streamq import` on rollouts, beside pyarrow on the same table, each in a new process."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def _peak_mib():
    return (
        next(int(line.split()[1]) for line in Path("/proc/self/status").read_text().splitlines() if "VmHWM" in line)
        >> 10
    )


def command(*words):
    from streamq.cli import main
    from streamq.cli.look import transfer  # imports are not timed

    with transfer.travelling_light():
        from streamq.client.archive import exports  # noqa: F401

    before, started = _peak_mib(), time.perf_counter()
    main(words, standalone_mode=False)
    return {"seconds": time.perf_counter() - started, "peak_mib": _peak_mib(), "after_imports_mib": before}


def pyarrow(file):
    import pyarrow.parquet as pq

    started = time.perf_counter()
    table = pq.read_table(file)
    read = time.perf_counter()
    pq.write_table(table, file + ".again")
    return {"read_seconds": read - started, "write_seconds": time.perf_counter() - read, "peak_mib": _peak_mib()}


def fill(stream, nbytes):
    import torch

    torch.manual_seed(0)
    for group in range(1 << 30):
        lengths = torch.randint(256, 4096, (8,)).tolist()
        columns = {
            "prompt": torch.randint(150_000, (1, 512)).expand(8, 512),
            "response": [torch.randint(150_000, (n,)) for n in lengths],
            "mask": [torch.ones(n, dtype=torch.int64) for n in lengths],
            "log_probs": [-torch.rand(n) for n in lengths],
            "reward": torch.rand(8),
            "info": [{"source": "math", "turns": n % 7, "answer": str(n)} for n in lengths],
        }
        stream.put_many([f"p{group}-{n}" for n in range(8)], columns, tags={"uid": f"p{group}"}, version=group // 64)
        if (nbytes := nbytes - 20 * sum(lengths) - 8 * 512 * 8) <= 0:
            return


def main():
    import streamq

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, default=1024)
    mib = parser.parse_args().mib
    with tempfile.TemporaryDirectory() as folder, streamq.sync.start(memory=(2 * mib + 64) << 20) as sq:
        file, engine = f"{folder}/rollouts.parquet", ["--address", sq.address]
        fill(sq.stream("rollouts"), mib << 20)
        for step in (
            ["command", "export", "rollouts", file, *engine],
            ["command", "import", "replay", file, *engine],
            ["pyarrow", file],
        ):
            code = f"from tests.looking.benchmark import *; print(json.dumps({step[0]}(*sys.argv[1:])))"
            lines = subprocess.check_output([sys.executable, "-c", code, *step[1:]], text=True).splitlines()
            print(
                step[step[0] == "command"], {name: round(n, 2) for name, n in json.loads(lines[-1]).items()}, flush=True
            )
            sq.delete_stream("replay" if "import" in step else "rollouts")


if __name__ == "__main__":
    main()
