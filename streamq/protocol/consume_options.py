"""Which options of `consume` go together. The client checks them, and the engine checks again."""

from __future__ import annotations

from typing import Any

import msgspec

from streamq.errors import UsageError
from streamq.protocol.messages import ConsumeOptions

_DEFAULTS = ConsumeOptions(fields=[])
_NEEDS = {
    "group_by": "group_size",
    "group_size": "group_by",
    "group_deadline": "group_by",
    "group_policy": "group_by",
    "max_tokens": "length_field",
    "on_stale": "max_staleness",
    "batches_per_version": "max_staleness",
    "rank": "world_size",
    "replica_rank": "replica_size",
    "cp_rank": "cp_size",
    "cp_split": "cp_size",
    "cp_size": "cp_split",
}
_OF_THE_TASK = (
    "group_by", "group_size", "group_deadline", "group_policy", "length_field", "max_staleness", "on_stale",
    "selector", "selector_options", "seed", "max_uses", "capacity", "world_size", "replica_size", "drop_last",
    "cp_size", "cp_split",
)  # fmt: skip
_OF_RANKS = ("batch_size", "max_tokens", "max_attempts")


def has_ranks(options: ConsumeOptions) -> bool:
    return options.world_size is not None or options.replica_size is not None or options.cp_size is not None


def bounds_staleness(options: ConsumeOptions) -> bool:
    return options.max_staleness is not None and options.on_stale == "drop"


def terms(options: ConsumeOptions) -> dict[str, Any]:
    """The options that all the consumers of a task must agree on, where they are not the defaults."""
    names = _OF_THE_TASK + _OF_RANKS * has_ranks(options)
    return {name: getattr(options, name) for name in names if _given(options, name)}


def checked(options: ConsumeOptions) -> ConsumeOptions:
    """With `batch_size` filled in. Raises if they contradict each other, or could never fill a batch."""
    for name, other in _NEEDS.items():
        if _given(options, name) and not _given(options, other):
            raise UsageError(f"{name}={getattr(options, name)!r} needs {other}= as well")
    for name, bound in (("rank", "world_size"), ("replica_rank", "replica_size"), ("cp_rank", "cp_size")):
        index, count = getattr(options, name), getattr(options, bound)
        if count is not None and (index is None or index >= count):
            raise UsageError(f"{bound}={count} needs a {name} from 0 to {count - 1}, not {index}")
    group, ranks = options.group_size or 1, options.world_size or 1
    size = options.batch_size or (None if options.max_tokens else group * ranks)
    if size is not None and size % group:
        raise UsageError(f"batch_size={size} counts samples, so it must be a multiple of group_size={group}")
    if size is not None and size < group * ranks:
        raise UsageError(
            f"batch_size={size} is the global batch, and must be {group * ranks} or more to give each of "
            f"world_size={ranks} ranks a {'group' if options.group_by else 'sample'}"
        )
    if options.max_tokens is not None and options.max_tokens < ranks:
        raise UsageError(f"max_tokens={options.max_tokens} is the global budget, too small for world_size={ranks}")
    if options.capacity is not None and (size is None or options.capacity < size):
        raise UsageError(f"capacity={options.capacity} might never hold a batch: give a batch_size that is no larger")
    if options.max_wait is not None and (has_ranks(options) or options.drop_last):
        raise UsageError("max_wait= gives short batches, so it cannot go with drop_last=, world_size= or other ranks")
    if options.seed is not None and options.selector in ("fifo", "local"):
        raise UsageError(f"seed= does nothing for selector={options.selector!r}: choose 'uniform' or 'priority'")
    return msgspec.structs.replace(options, batch_size=size)


def _given(options: ConsumeOptions, name: str) -> bool:
    return bool(getattr(options, name) != getattr(_DEFAULTS, name))
