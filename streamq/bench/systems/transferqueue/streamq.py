"""TransferQueue on `storage_backend: StreamQ`: the same client calls as on its other storage."""

from functools import partial

import streamq.integrations.transferqueue  # noqa: F401
from streamq.bench.systems import STREAMQ, transferqueue

start = partial(transferqueue.start, {"storage_backend": "StreamQ", "StreamQ": {"memory": "2GiB"}})
DRIVERS = transferqueue.drivers(STREAMQ)
