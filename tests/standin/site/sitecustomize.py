"""With this folder on PYTHONPATH, a whole program and its children get the cards that STANDIN describes."""

import atexit
import json
import os
import sys


def _check(runtime):
    if runtime.violations:
        print(f"rules were broken: {runtime.violations}", file=sys.stderr, flush=True)
        os._exit(70)


if not any("streamq-engine" in word or "resource_tracker" in word for word in sys.orig_argv):
    from tests import standin

    atexit.register(_check, standin.install(**json.loads(os.environ["STANDIN"])))
