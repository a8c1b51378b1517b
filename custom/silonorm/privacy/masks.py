"""Pairwise masks, which cancel in the sum over a group of sites (after Bonawitz et al. 2017).

    k_ij = HKDF-SHA256(X25519(site i, site j), i, j, context)      m_ij = AES-256-CTR's stream under k_ij
    site i sends  q_i + Σ_{j > i} m_ij − Σ_{j < i} m_ij   mod 2^b

The context is a digest of all that the site was told, so the masks cancel only if all were told the same
(against Pasquini et al. 2022). It also holds the request's number, so no key serves twice.
"""

import hashlib
import hmac
import json
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from silonorm.core.files import StorageError, locked, write_text, writing
from silonorm.core.tensors import Tensors
from silonorm.privacy.fixed_point import PIECE, pieces

_ZEROS = memoryview(bytes(8 * PIECE))
_AES_BLOCK = 16
_REMEDY = "Restore it, or remove it to get a new key, which peers that pinned the old one must pin again."


def digest(facts: object, tensors: Tensors | None = None) -> str:
    """Of anything that JSON can hold, and of tensors."""
    ordered = sorted((tensors or {}).items())
    layout = [(name, list(each.shape), str(each.dtype)) for name, each in ordered]
    hashed = hashlib.sha256(json.dumps([facts, layout], sort_keys=True).encode())
    for _, each in ordered:
        hashed.update(each.contiguous().view(-1).view(torch.uint8).numpy().data)
    return hashed.hexdigest()


def add_masks(coded: Tensors, site: str, secrets: Mapping[str, bytes], context: str) -> None:
    """In place. `secrets` holds what this site shares with each of the others."""
    streams = []
    for peer, secret in secrets.items():
        key = _derived(secret, f"silonorm mask {min(site, peer)} {max(site, peer)} {context}")
        stream = Cipher(algorithms.AES(key), modes.CTR(bytes(_AES_BLOCK))).encryptor()
        streams.append((stream, np.add if site < peer else np.subtract))
    mask = bytearray(len(_ZEROS) + _AES_BLOCK)
    for name in sorted(coded):
        for part in pieces(coded[name]):
            for stream, apply in streams:
                stream.update_into(_ZEROS[: part.nbytes], mask)
                apply(part, np.frombuffer(mask, part.dtype.newbyteorder("<"), len(part)), out=part)


def add_up(masked: Iterable[Tensors]) -> Tensors:
    """Modulo each type's width, holding one site's tensors at a time."""
    total: dict[str, np.ndarray] = {}
    for tensors in masked:
        for name, each in tensors.items():
            values = each.numpy()
            total[name] = np.add(total[name], values, out=total[name]) if name in total else values.copy()
    return {name: torch.from_numpy(each) for name, each in total.items()}


class Endorser(Protocol):
    """Ties a key to a site's name, by whatever identities the engine has."""

    def endorse(self, statement: str) -> dict[str, str]: ...

    def is_endorsed(self, site: str, statement: str, endorsement: dict[str, str]) -> bool: ...


class SiteKey:
    """A site's own X25519 key, which is made if its file is missing, and never leaves the site."""

    def __init__(self, path: Path) -> None:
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
        self.secret_with = cache(self._secret_with)

    def _secret_with(self, public: str) -> bytes:
        return self._key.exchange(X25519PublicKey.from_public_bytes(bytes.fromhex(public)))

    def keyed_digest(self, text: str) -> str:
        """The same for the same text in any run. Without the key, it confirms no guess at the text."""
        key = _derived(self._key.private_bytes_raw(), "silonorm digest")
        return hmac.digest(key, text.encode(), "sha256").hex()[:32]


def fingerprint(public: str) -> str:
    return hashlib.sha256(bytes.fromhex(public)).hexdigest()


def _derived(secret: bytes, purpose: str) -> bytes:
    return HKDF(hashes.SHA256(), 32, salt=None, info=purpose.encode()).derive(secret)


def _create(path: Path) -> None:
    """Two jobs may start at once, and must end with the same key."""
    pem = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    with locked(path):
        if not path.exists():
            write_text(path, X25519PrivateKey.generate().private_bytes(*pem).decode(), mode=0o600)
