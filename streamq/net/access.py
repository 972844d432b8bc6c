"""The keys that follow from a token. The token itself is used for nothing else, and goes nowhere."""

from __future__ import annotations

import hashlib
import hmac
from functools import lru_cache

from streamq.errors import UsageError

_ROUNDS = 50_000  # slows the guessing of a weak token from a recorded handshake
SEAL_BYTES = 32


def key_of(token: str | None) -> bytes | None:
    if token is not None and not (isinstance(token, str) and token):
        raise UsageError("a token must be a string that is not empty, such as secrets.token_hex(16)")
    return _stretch(token) if token else None


@lru_cache(maxsize=8)
def _stretch(token: str) -> bytes:
    return hashlib.pbkdf2_hmac("sha256", token.encode(errors="surrogatepass"), b"streamq token 1", _ROUNDS)


def mac(key: bytes, message: bytes) -> bytes:
    return hmac.digest(key, message, "sha256")


def seal(key: bytes, message: bytes) -> bytes:
    """For grants, of which each remote read has one. Keyed BLAKE2 takes a fraction of the time of `mac`."""
    return hashlib.blake2b(message, key=key, digest_size=SEAL_BYTES).digest()


def is_sealed(key: bytes, message: bytes, claimed: bytes) -> bool:
    return hmac.compare_digest(seal(key, message), claimed)


def bulk_key(key: bytes) -> bytes:
    return mac(key, b"bulk")


def curve_pair(key: bytes, side: bytes) -> tuple[bytes, bytes]:
    """The public and the secret key of one side of a control connection, as ZeroMQ writes them."""
    import zmq
    from zmq.utils import z85

    secret = z85.encode(mac(key, b"curve " + side))
    return zmq.curve_public(secret), secret
