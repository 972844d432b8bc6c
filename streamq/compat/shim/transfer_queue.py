"""`streamq run` puts this folder first on the path, so that `import transfer_queue` gives the drop-in."""

import importlib.util
import sys

# Not an ImportError, which veRL would catch: it would go on, and fail later with no word of the cause.
if importlib.util.find_spec("streamq") is None:
    sys.exit(
        f"Error: `streamq run` has reached a Python that lacks streamq, {sys.executable}. `uv run` has an environment "
        f"of its own: in streamq's folder, run `uv pip install --python {sys.executable} '.[verl]'`. "
        "Or set VERL_USE_UV=0, with which veRL's scripts do not use uv"
    )

from streamq.compat import switch, transfer_queue

sys.modules[__name__] = transfer_queue
switch.activate()
