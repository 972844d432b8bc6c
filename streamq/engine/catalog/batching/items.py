"""What the parts of a ready set pass to each other, and to the backlog."""

from __future__ import annotations

from typing import Any, NamedTuple

import msgspec

from streamq.engine.catalog.samples.sample import Sample


class Item(msgspec.Struct, gc=False, eq=False):
    """A sample, or a group, that is ready as a whole. Selectors see it as a `streamq.selectors.Item`."""

    samples: tuple[Sample, ...]
    group: Any  # the value of its tag
    age: int  # its first `order`
    order: int
    uses: int
    tokens: int = 0
    version: int | None = None
    waiting: bool = False  # else it is out on a lease
    short: str | None = None  # why it has lost a member while it was out

    @property
    def keys(self) -> list[str]:
        return [sample.key for sample in self.samples]

    @property
    def tags(self) -> list[dict[str, Any]]:
        return [dict(sample.tags or ()) for sample in self.samples]


class Verdict(NamedTuple):
    """Samples that the ready set has let go of, for the backlog to conclude."""

    samples: list[Sample]
    reason: str | None  # None counts them as acknowledged
    group: Any = None  # set once for each group that is given up, or was delivered in part
    why_lost: str | None = None  # if set, the task raises `SampleLost` with this text
