"""How the streams of the drop-in's jobs are named, which keeps each job's apart on one engine."""

from __future__ import annotations

SHARED = "shared"  # the job whose streams have plain names
SHARED_TICKET = "/"  # is in the ticket of a `Claim` that several ranks make
TEMPORARY = "~"  # begins the name of a job whose streams end with it
PUBLIC = "__public__"  # the partition whose values the job's other partitions may link to
NOTES = "transfer_queue.notes"  # a stream whose one key's tags tell every process what the first has set up
TAG_MARK = b"\0streamq value\0"  # begins a tag that stands for an encoded value
_ROOT = "transfer_queue/"


def prefix_of(job: str) -> str:
    return "" if job == SHARED else f"{_ROOT}{job}/"


def job_of(stream: str) -> str:
    job, slash, _ = stream.removeprefix(_ROOT).partition("/")
    return job if slash and stream.startswith(_ROOT) else SHARED
