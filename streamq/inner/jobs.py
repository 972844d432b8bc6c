"""The names of a drop-in job's streams, as the engine reads them."""

from streamq.protocol.jobs import SHARED, TEMPORARY, job_of, prefix_of

__all__ = ["SHARED", "TEMPORARY", "job_of", "prefix_of"]
