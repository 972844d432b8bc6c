import sys
from collections import Counter

from tests.simulation.job import Job

count, first = int(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 0
totals, failed = Counter(), []
for seed in range(first, first + count):
    try:
        totals += Job(seed).run()
    except Exception as error:  # noqa: BLE001 - every seed is tried, and the failures are listed
        failed.append(seed)
        print(f"seed {seed}: {error!r:.600}", flush=True)
print(f"{count} seeds from {first}, {len(failed)} failed: {dict(sorted(totals.items()))}")
sys.exit(bool(failed))
