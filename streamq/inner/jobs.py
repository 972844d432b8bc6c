"""The names of a drop-in job's streams, as the engine reads them."""

from streamq.protocol.jobs import NOTES, PUBLIC, SHARED, SHARED_TICKET, TAG_MARK, TEMPORARY, job_of, prefix_of

__all__ = ["NOTES", "PUBLIC", "SHARED", "SHARED_TICKET", "TAG_MARK", "TEMPORARY", "job_of", "prefix_of"]
