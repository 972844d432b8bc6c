"""Which commits were applied, so that a writer whose connection broke sends none of them twice."""

from __future__ import annotations

from streamq.protocol.messages import Commit

_WRITERS_REMEMBERED = 16384  # beyond the most that have been connected at once


class Receipts:
    def __init__(self) -> None:
        self.of: dict[str, list[int]] = {}  # by writer, the least recent first
        self._fences: dict[str, int] = {}
        self._room = _WRITERS_REMEMBERED

    def expect(self, writers: int) -> None:
        """So many are connected. However busy they are, they must not push out one that is connecting again."""
        self._room = max(self._room, writers + _WRITERS_REMEMBERED)

    def fence(self, writer: str, id: int) -> None:
        """The writer is being told which of its commits before `id` were applied, so no other of them may be."""
        self._fences[writer] = max(self._fences.pop(writer, 0), id)
        if len(self._fences) > self._room:
            del self._fences[next(iter(self._fences))]

    def is_late(self, commit: Commit) -> bool:
        """Whether it was held up on a connection that its writer has since replaced."""
        return commit.writer is not None and commit.id < self._fences.get(commit.writer[0], 0)

    def load(self, stored: dict[str, list[int]]) -> None:
        """Any of them may have been connected."""
        self.of = dict(stored)
        self.expect(len(stored))

    def note(self, commit: Commit) -> dict[str, list[int]]:
        """Returns what changed."""
        if commit.writer is None:
            return {}
        writer, oldest_unanswered = commit.writer
        ids = self.of[writer] = [id for id in self.of.pop(writer, ()) if id >= oldest_unanswered]
        ids.append(commit.id)
        if len(self.of) > self._room:
            del self.of[next(iter(self.of))]
        return {writer: self.of[writer]}
