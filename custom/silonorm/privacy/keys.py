"""A site's own X25519 key, with which it agrees on a secret with each peer. It never leaves the site."""

import hashlib
import hmac
from pathlib import Path
from typing import Protocol

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from filelock import FileLock

from silonorm.core.files import StorageError, atomic_path, writing

_REMEDY = "Restore it, or remove it to get a new key, which peers that pinned the old one must pin again."


class Endorser(Protocol):
    """Ties a key to a site's name, by whatever identities the engine has."""

    def endorse(self, statement: str) -> dict[str, str]: ...

    def is_endorsed(self, site: str, statement: str, endorsement: dict[str, str]) -> bool: ...


class SiteKey:
    def __init__(self, path: Path) -> None:
        """Makes the key if the file is missing."""
        with writing(path):
            if not path.exists():
                _create(path)
        try:
            key = serialization.load_pem_private_key(path.read_bytes(), None)
        except (OSError, ValueError, TypeError, UnsupportedAlgorithm):
            key = None
        if not isinstance(key, X25519PrivateKey):
            raise StorageError(f"{path} cannot be read as an X25519 key. {_REMEDY}", "its key cannot be read")
        self._key = key
        self.public = key.public_key().public_bytes_raw().hex()

    def secret_with(self, public: str) -> bytes:
        return self._key.exchange(X25519PublicKey.from_public_bytes(bytes.fromhex(public)))

    def keyed_digest(self, text: str) -> str:
        """The same for the same text in any run. Without the key, it confirms no guess at the text."""
        key = HKDF(SHA256(), 32, salt=None, info=b"silonorm digest").derive(self._key.private_bytes_raw())
        return hmac.digest(key, text.encode(), "sha256").hex()[:32]


def fingerprint(public: str) -> str:
    return hashlib.sha256(bytes.fromhex(public)).hexdigest()


def _create(path: Path) -> None:
    """Two jobs may start at once, and must end with the same key."""
    with FileLock(path.with_name(f".{path.name}.lock")):
        if not path.exists():
            pem = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
            with atomic_path(path) as scratch:
                scratch.touch(0o600)
                scratch.write_bytes(X25519PrivateKey.generate().private_bytes(*pem))
