"""Opens a bulk connection: each side proves that it has the token, and they agree on keys that no other one has.

holder  greeting, offer
reader  offer, proof
holder  proof

An offer is whether that side wants encryption, and a new X25519 key. A proof is an HMAC of both offers, so nobody in
between can turn encryption off. The keys come by HKDF from the token and the exchange, so a token that leaks later does
not open a recording.
"""

from __future__ import annotations

import hmac
import socket
from typing import Literal

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

from streamq.errors import AuthError
from streamq.net.access import mac
from streamq.net.cipher import Cipher, derive
from streamq.net.records import Checksum, Records
from streamq.protocol.messages import GREETING, VERSION

HELLO = GREETING.pack(b"SQBK", VERSION)
OFFER_BYTES = 33


class Handshake:
    def __init__(self, side: Literal[b"holder", b"reader"], key: bytes, encrypt: bool) -> None:
        self._side = side
        self._other = b"reader" if side == b"holder" else b"holder"
        self._key = key
        self._private = X25519PrivateKey.generate()
        self.offer = bytes([encrypt]) + self._private.public_key().public_bytes_raw()

    def proof(self, theirs: bytes) -> bytes:
        return mac(self._key, self._side + self.offer + theirs)

    def finish(self, sock: socket.socket, theirs: bytes, proof: bytes) -> Records:
        """The connection is encrypted unless neither side wants that."""
        if not hmac.compare_digest(proof, mac(self._key, self._other + theirs + self.offer)):
            raise AuthError("it has another token, or the network damaged the handshake")
        if not (self.offer[0] or theirs[0]):
            return Records(sock, Checksum(), Checksum())
        try:
            shared = self._private.exchange(X25519PublicKey.from_public_bytes(theirs[1:]))
        except ValueError:
            raise AuthError("its key for this connection is not a valid one") from None
        outward = derive(shared, self._side + self.offer + theirs, self._key)
        return Records(sock, Cipher(outward), Cipher(derive(shared, self._other + theirs + self.offer, self._key)))
