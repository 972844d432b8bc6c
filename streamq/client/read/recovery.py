"""Decides whether a read that failed is planned again, for `get` and for consumers alike."""

from __future__ import annotations

from streamq.client.batch.contents import Contents
from streamq.client.read.from_disk import Unreadable
from streamq.client.read.land import HbmOutOfReach
from streamq.errors import Replan
from streamq.net.bulk import Unreachable
from streamq.protocol import messages as p

_TRIES_PER_READ = 2  # of a node that is alive, but that this process cannot reach


class Recovery:
    """After an error, ask the engine the `question` if there is one, and give its answer to `should_retry`."""

    detour: str | None = None  # why this reader no longer copies from HBM
    _misses = 0

    def question(self, error: Exception) -> p.Call | None:
        if isinstance(error, Unreadable):
            return p.Suspect(0, error.location)
        return p.Unreachable(0, error.node) if isinstance(error, Unreachable) else None

    def should_retry(self, error: Exception, answer: object) -> bool:
        if isinstance(error, HbmOutOfReach):
            self.detour = f"units in HBM are demoted first, as {error}"
        elif isinstance(error, Unreadable):  # if the engine cannot read the unit either, its next plan does without it
            return not answer
        elif isinstance(error, Unreachable):  # a lost node's units are planned from replicas, or declared lost
            self._misses += bool(answer) and error.counts
            if self._misses >= _TRIES_PER_READ:
                self._misses = 0
                return False
        return isinstance(error, HbmOutOfReach | Unreachable | Replan)

    def landed(self, contents: Contents) -> Contents:
        self._misses = 0
        if self.detour is not None:
            contents.note(self.detour)
        return contents
