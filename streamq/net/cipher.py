"""Encrypts records with AES-128-GCM, as TLS 1.3 does.

Each direction has its own key, and a record's number is its nonce, so none can be dropped, repeated or moved.
"""

from __future__ import annotations

import mmap
from collections import deque

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from streamq.net.records import EMPTY, RECORD_BYTES_MAX, TAG_BYTES

_RECORDS_PER_KEY = 1 << 16  # well within what one AES-GCM key may safely encrypt
_buffers: deque[memoryview] = deque(maxlen=16)  # that no connection is using. Fresh pages would cost more than AES


def derive(secret: bytes, purpose: bytes, salt: bytes | None = None) -> bytes:
    return HKDF(SHA256(), 32, salt, purpose).derive(secret)


class Cipher:
    def __init__(self, secret: bytes) -> None:
        self._secret = secret
        self._number = 0
        self._buffer = EMPTY

    def seal(self, plain: memoryview) -> list[memoryview]:
        nonce, room = self._next_nonce(), self.room_for(plain)
        self._aead.encrypt_into(nonce, plain, None, room[0])
        return room

    def room_for(self, plain: memoryview) -> list[memoryview]:
        if not self._buffer:
            try:
                self._buffer = _buffers.pop()
            except IndexError:
                self._buffer = memoryview(mmap.mmap(-1, RECORD_BYTES_MAX + TAG_BYTES, mmap.MAP_PRIVATE))
        return [self._buffer[: len(plain) + TAG_BYTES]]

    def open(self, room: list[memoryview], plain: memoryview) -> bool:
        nonce = self._next_nonce()
        try:
            self._aead.decrypt_into(nonce, room[0], None, plain)
        except InvalidTag:
            return False
        return True

    def rest(self) -> None:
        if self._buffer:
            _buffers.append(self._buffer)
        self._buffer = EMPTY

    def _next_nonce(self) -> bytes:
        if not self._number % _RECORDS_PER_KEY:
            self._aead, self._secret = AESGCM(derive(self._secret, b"key")[:16]), derive(self._secret, b"next")
        self._number += 1
        return self._number.to_bytes(12, "big")
