"""TransferQueue's default storage with two storage units, which suits large batches better than one."""

from functools import partial

from streamq.bench.systems import TRANSFER_QUEUE_SHARDED, transferqueue

start = partial(transferqueue.start, {"SimpleStorage": {"num_data_storage_units": 2}})
DRIVERS = transferqueue.drivers(TRANSFER_QUEUE_SHARDED)
