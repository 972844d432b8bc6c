"""A stream's blobs: large values in units of their own, which equal values share. Each node keeps one of each."""

from __future__ import annotations

from collections.abc import Sequence

from streamq.engine.catalog.unit import Unit
from streamq.errors import BlobsMissing
from streamq.protocol.messages import Blob


class Blobs:
    def __init__(self) -> None:
        self._by_digest: dict[bytes, list[Unit]] = {}

    def add(self, unit: Unit) -> None:
        self._by_digest.setdefault(unit.digest, []).append(unit)

    def remove(self, unit: Unit) -> None:
        self._by_digest[unit.digest].remove(unit)
        if not self._by_digest[unit.digest]:
            del self._by_digest[unit.digest]

    def find(self, digest: bytes, beside: Unit, saved: bool) -> Unit | None:
        """The blob on the node that took this unit in. It must have a durable copy if that is `saved`.

        The newest comes first: it may have been put because an older one is damaged, which a restart forgets.
        """
        near = (unit for unit in reversed(self._by_digest.get(digest, ())) if set(beside.nodes[:1]) <= set(unit.nodes))
        return next((unit for unit in near if unit.place is not None or not saved), None)

    def choose(self, blobs: Sequence[Blob], brought: Sequence[Unit | None], beside: Unit, saved: bool) -> list[Unit]:
        """For each of a commit's blobs, the unit that is held already, or else the one that came with it."""
        chosen = [self.find(blob.digest, beside, saved) or unit for blob, unit in zip(blobs, brought, strict=True)]
        if missing := [blob.digest.hex() for blob, unit in zip(blobs, chosen, strict=True) if unit is None]:
            raise BlobsMissing("the put refers to values that its node does not have", missing)
        return list(filter(None, chosen))
