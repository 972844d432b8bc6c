"""TransferQueue on openYuanrong: the same client calls, and a worker that TransferQueue starts itself."""

from functools import partial

from streamq.bench.systems import TRANSFER_QUEUE_YUANRONG, transferqueue, yuanrong

BACKEND = {"storage_backend": "Yuanrong", "Yuanrong": {"worker_args": yuanrong.WORKER_OPTIONS}}

start = partial(transferqueue.start, BACKEND)
DRIVERS = transferqueue.drivers(TRANSFER_QUEUE_YUANRONG)
