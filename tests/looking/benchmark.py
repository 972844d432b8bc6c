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


def _timed(work):
    started, spent = time.perf_counter(), time.process_time()
    work()
    return {"seconds": time.perf_counter() - started, "processor_s": time.process_time() - spent, "mib": _peak_mib()}


def command(*words):
    from streamq.cli import main
    from streamq.cli.look import transfer  # imports are not timed

    with transfer.travelling_light():
        from streamq.client.archive import exports  # noqa: F401

    return {"mib_after_imports": _peak_mib(), **_timed(lambda: main(words, standalone_mode=False))}


def write(file):
    """With pyarrow's defaults. It then reads the file that it wrote."""
    import pyarrow.parquet as pq

    table = pq.read_table(file)
    return _timed(lambda: pq.write_table(table, file))


def read(file):
    import pyarrow.parquet as pq

    return _timed(lambda: pq.read_table(file))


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
            return 8 * (group + 1)


def main():
    import streamq

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, default=1024)
    mib = parser.parse_args().mib
    with tempfile.TemporaryDirectory() as folder, streamq.sync.start(memory=(2 * mib + 64) << 20) as sq:
        file, engine = f"{folder}/rollouts.parquet", ["--address", sq.address]
        count = fill(sq.stream("rollouts"), mib << 20)
        for step in (
            ["command", "export", "rollouts", file, *engine],
            ["command", "import", "replay", file, *engine],
            ["write", file],
            ["read", file],
        ):
            code = f"from tests.looking.benchmark import *; print(json.dumps({step[0]}(*sys.argv[1:])))"
            lines = subprocess.check_output([sys.executable, "-c", code, *step[1:]], text=True).splitlines()
            print(
                step[step[0] == "command"], {name: round(n, 2) for name, n in json.loads(lines[-1]).items()}, flush=True
            )
            if step[0] == "command":
                assert sq.stats()["streams"][step[2]]["samples"] == count
                sq.delete_stream(step[2])


if __name__ == "__main__":
    main()
