"""What a writer remembers of its large values, so that it copies and reads no more of the next than it must."""

from __future__ import annotations

from collections.abc import Container
from itertools import islice

from streamq.protocol import messages as p
from streamq.units.pack import Draft
from streamq.units.study import Study

_BLOBS_REMEMBERED = 4096


class SentBlobs:
    """A draft goes through `study`, `arrange`, and once it is written, `describe`."""

    def __init__(self) -> None:
        self.guessing = True  # the types of integers, until a guess is wrong
        self._digests: dict[int, bytes | None] = {}  # by glimpse, the latest last. None while it is being written

    def study(self, draft: Draft, shareable: bool) -> Study:
        return draft.study(self._digests if shareable else None, self.guessing)

    def arrange(self, draft: Draft, lacking: Container[bytes]) -> None:
        """If the engine lacks a blob that is taken for known, it says so, and the writes start again."""
        draft.arrange(self._digests, lacking)
        self._remember(draft, written=False)

    def describe(self, draft: Draft, commit: p.Commit) -> None:
        commit.blobs = [p.Blob(b.reference.digest, b.nbytes, b.leaf.nbytes, b.users) for b in draft.blobs.values()]
        commit.saved_bytes = draft.saved_bytes
        self._remember(draft, written=True)

    def forget(self, gone: Container[bytes | None]) -> None:
        """Those values are then new again, and are not read a second time before they are copied."""
        self._digests = {glimpse: digest for glimpse, digest in self._digests.items() if digest not in gone}

    def stop_guessing(self) -> None:
        self.guessing = False
        self.forget({None})

    def _remember(self, draft: Draft, *, written: bool) -> None:
        digests = self._digests
        for blob in draft.blobs.values():
            assert blob.leaf.glimpse is not None
            digests.pop(blob.leaf.glimpse, None)
            digests[blob.leaf.glimpse] = blob.reference.digest if written else blob.leaf.digest or None
        for glimpse in list(islice(digests, max(0, len(digests) - _BLOBS_REMEMBERED))):
            del digests[glimpse]
