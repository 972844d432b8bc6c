"""Who is making which samples: a stream's writers, and their permits from `pace`.

Each sample and each appended field points to its author, so an author's end is one assignment, however much it wrote.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Container, Iterable
from dataclasses import dataclass

from streamq.protocol.messages import Commit

_BEHEADED_MAX = 65536
Ticket = tuple[int, int]  # a peer, and a number of its choosing


class Fate(enum.Enum):
    WORKING = enum.auto()
    ENDED = enum.auto()  # its block or its client came to a clean end
    LOST = enum.auto()  # it raised or died, or is known only from a journal


@dataclass(eq=False, slots=True)
class Author:
    """A client, or one `pace` block of a client. It stands for one attempt at whatever it writes."""

    writer: str  # names the client, on all its connections
    permit: int | None = None
    client: Author | None = None  # a permit's
    peer: int = 0
    fate: Fate = Fate.WORKING
    granted: int = 0  # samples
    promised: int = 0  # those of them that it has not begun
    version: int = 0  # that it was granted at
    void: bool = False  # the job has gone back to before its work
    first_permit: float = math.inf  # of a client: any with a lower number was granted on an earlier connection

    @property
    def name(self) -> tuple[str, int | None]:
        """After a clean end, a block's work is its client's."""
        return self.writer, None if self.fate is Fate.ENDED else self.permit

    def has_gone(self, *, unsealed: bool) -> bool:
        """A client that ends cleanly may have left whole fields for others to write, but not a seal."""
        fate = self.fate if self.client is None or self.fate is Fate.LOST else self.client.fate
        return fate is Fate.LOST or (unsealed and fate is Fate.ENDED)

    def is_open_block_of(self, peer: int) -> bool:
        return self.permit is not None and self.peer == peer and self.fate is Fate.WORKING

    def continues(self, earlier: Author | None) -> bool:
        """Whether this is the same attempt. A block's helper threads write as its client. Two blocks are two."""
        if earlier is None or earlier.writer != self.writer:
            return False
        return earlier.permit in (None, self.permit) or (self.permit is None and earlier.fate is not Fate.LOST)


SILENT = Author("", fate=Fate.LOST)  # takes over samples that everything waits for, and that nobody writes to


class Authors:
    def __init__(self) -> None:
        self._clients: dict[int, Author] = {}  # by peer
        self._permits: dict[Ticket, Author] = {}
        self._raised: dict[int, dict[int, Author]] = {}  # by peer and permit: tasks that they started may write on
        self.beheaded: dict[str, Author] = {}  # keys whose unsealed chunks are gone, and who may still append to them
        self.granted = self.promised = 0  # over all permits
        self.some_gone = 0  # reasons to look for abandoned samples, since a look last found none

    def of(self, peer: int, commit: Commit) -> list[Author]:
        """One for each row."""
        client = self._clients.get(peer) or self._client(peer)
        if commit.writer is not None:
            client.writer = commit.writer[0]
        if commit.permits is None:
            return [client] * len(commit.keys)
        authors = {id: self._block(client, id) for id in set(commit.permits) if id is not None}
        for author in authors.values():
            author.writer = client.writer
            self.some_gone += author.fate is Fate.LOST
        return [client if id is None else authors[id] for id in commit.permits]

    def began(self, authors: Iterable[Author | None]) -> None:
        """Each has created a sample, which now counts for itself."""
        for author in authors:
            if author is not None and author.promised:
                author.promised -= 1
                self.promised -= 1

    def grant(self, peer: int, id: int, samples: int, version: int) -> None:
        self.end(peer, id, Fate.ENDED)
        client = self._client(peer)
        client.first_permit = min(client.first_permit, id)
        self._permits[peer, id] = Author("", id, client, peer, Fate.WORKING, samples, samples, version)
        self.granted += samples
        self.promised += samples

    def end(self, peer: int, id: int, fate: Fate) -> None:
        if (author := self._permits.pop((peer, id), None)) is not None:
            self.granted -= author.granted
            self.promised -= author.promised
            author.fate, author.promised = fate, 0
            if fate is Fate.LOST:
                self._raised.setdefault(peer, {})[id] = author
                self.some_gone += 1

    def go_back(self, version: int, cut_off: Container[Author | None]) -> None:
        """Void the blocks that work for a later version, and those whose episodes are gone and would lack a start."""
        for author in self._permits.values():
            author.void |= author.version > version or author in cut_off

    def behead(self, key: str, author: Author | None) -> None:
        if author is not None and not author.has_gone(unsealed=True):
            self.beheaded[key] = author
            if len(self.beheaded) > _BEHEADED_MAX:
                del self.beheaded[next(iter(self.beheaded))]

    def leave(self, peer: int, fate: Fate) -> None:
        if (client := self._clients.pop(peer, None)) is not None:
            client.fate = fate
            self.some_gone += 1
            for _, id in [ticket for ticket in self._permits if ticket[0] == peer]:
                self.end(peer, id, Fate.LOST)
            self._raised.pop(peer, None)

    def adds_up(self) -> bool:
        permits = self._permits.values()
        return (self.granted, self.promised) == (sum(a.granted for a in permits), sum(a.promised for a in permits))

    def _block(self, client: Author, id: int) -> Author:
        """One that is not known was granted before its client reconnected, or has ended with writes on their way."""
        if known := self._permits.get((client.peer, id)) or self._raised.get(client.peer, {}).get(id):
            return known
        author = Author("", id, client, client.peer)
        if id < client.first_permit:  # its end is yet to come, and must abandon its samples if it raises
            self._permits[client.peer, id] = author
        return author

    def _client(self, peer: int) -> Author:
        if peer not in self._clients:
            self._clients[peer] = Author(f"peer {peer}", peer=peer)
        return self._clients[peer]
