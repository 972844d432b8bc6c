"""With this folder on PYTHONPATH, a whole program and its children get the cards that STANDIN describes."""

import json
import os
import sys

if not any("streamq-engine" in word or "resource_tracker" in word for word in sys.orig_argv):
    from tests import standin

    runtime = standin.install(**json.loads(os.environ["STANDIN"]))
    runtime.violate = lambda rule: print(f"rules were broken: {rule}", file=sys.stderr, flush=True)
    if any("forkserver" in word for word in sys.orig_argv):
        import torch._dynamo  # noqa: F401 - or each child would, at its first op on the stand-in
elif "HIXL_STANDIN" in os.environ:
    import mooncake.engine  # noqa: F401 - it brings the CANN that a node needs
