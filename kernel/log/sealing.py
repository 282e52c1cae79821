"""Encryption of content: AES-256-GCM under a key for each session, which a host key wraps.

A session's key is one of its blobs, named `key.<the number of erasures before it>`, so it is committed, exported and
erased with the content. Line 2 names it first:

    "$blobs":["key.0"],"$sealed":"<base64>"      small content
    "$blobs":["key.0","<blob>",...]              large content, whose pieces are encrypted one by one

Digests and blob keys are of the ciphertext, so verifying needs no key.
"""

import hmac
import os
import re
from base64 import urlsafe_b64decode
from collections.abc import Sequence

from annalis.kernel.errors import InvalidInput
from annalis.kernel.log.record import digest, encoded
from annalis.kernel.randomness import random_bytes

KEY_PREFIX = "key."

_NONCE_BYTES = 12


class Cipher:
    def __init__(self, secret: bytes, context: str) -> None:
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        self._aes, self._context = AESGCM(hmac.digest(secret, b"encryption", "sha256")), context.encode()
        self._nonces = hmac.digest(secret, b"nonces", "sha256")

    def seal(self, plain: bytes, repeatable: bool = False) -> bytes:
        """If `repeatable`, the same text gives the same bytes, so that a blob is stored once."""
        nonce = hmac.digest(self._nonces, plain, "sha256")[:_NONCE_BYTES] if repeatable else random_bytes(_NONCE_BYTES)
        return nonce + self._aes.encrypt(nonce, plain, self._context)

    def open(self, sealed: bytes) -> bytes:
        from cryptography.exceptions import InvalidTag

        try:
            return self._aes.decrypt(sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:], self._context)
        except InvalidTag:
            raise ValueError("it does not decrypt, so it or its key was changed") from None


class ContentKey(Cipher):
    def __init__(self, stream: str, name: str, secret: bytes) -> None:
        super().__init__(secret, stream)
        self.name, self.secret = name, secret
        self.unsaved: bytes | None = None
        """Its blob, as long as the store lacks that."""


class HostKey:
    def __init__(self, secret: bytes) -> None:
        self.fingerprint = hmac.digest(secret, b"fingerprint", "sha256")[:8].hex()
        self._secret = secret

    def new_key(self, stream: str, name: str) -> ContentKey:
        key = ContentKey(stream, name, os.urandom(32))
        key.unsaved = self.wrap(stream, key)
        return key

    def wrap(self, stream: str, key: ContentKey) -> bytes:
        body = b"%b.%b" % (self.fingerprint.encode(), encoded(self._cipher(stream, key.name).seal(key.secret)))
        return b"%b.%b" % (body, digest(body))

    def unwrap(self, stream: str, name: str, wrapped: bytes) -> ContentKey:
        return ContentKey(stream, name, self._cipher(stream, name).open(decoded(wrapped.split(b".")[1])))

    def _cipher(self, stream: str, name: str) -> Cipher:
        return Cipher(self._secret, f"{stream} {name}")


def key_name(erasures: int) -> str:
    return f"{KEY_PREFIX}{erasures}"


def wrapper_of(wrapped: bytes) -> str:
    """The fingerprint of the host key. Rotation rewrites a key's blob, so a checksum stands in for the chain."""
    body, _, check = wrapped.rpartition(b".")
    if digest(body) != check:
        raise ValueError("its key was changed")
    return body.partition(b".")[0].decode()


def decoded(text: bytes) -> bytes:
    return urlsafe_b64decode(text + b"==")


def host_keys(given: str | bytes | Sequence[str | bytes] | None) -> list[HostKey]:
    """Errors never quote a key."""
    if isinstance(given, str):
        given = given.split(",")
    listed = [] if given is None else given if isinstance(given, list | tuple) else [given]
    return [HostKey(_secret(each)) for each in listed]


def _secret(given: object) -> bytes:
    if isinstance(given, bytes) and len(given) == 32:
        return given
    if isinstance(given, str) and re.fullmatch("[0-9A-Fa-f]{64}", given.strip()):
        return bytes.fromhex(given)
    if isinstance(given, str) and re.fullmatch("[A-Za-z0-9+/_-]{43}=?", given.strip()):
        return decoded(given.strip().encode())
    raise InvalidInput(
        "An encryption key is 32 random bytes, as they are or in base64 or hex. Make one with: openssl rand -base64 32"
    )
