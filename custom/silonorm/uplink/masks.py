"""Pairwise masks, which cancel in the sum over a cohort (after Bonawitz et al. 2017).

    k_ij = HKDF-SHA256(X25519(site i, site j), i, j, context)      m_ij = AES-256-CTR's stream under k_ij
    site i sends  q_i + Σ_{j > i} m_ij − Σ_{j < i} m_ij   mod 2^b

The context is a digest of all that the site was told, so the masks cancel only if all were told the same
(against Pasquini et al. 2022). It also holds the request's number, so no key serves twice.
"""

import hashlib
import json
from collections.abc import Iterable, Mapping

import numpy as np
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from silonorm.core.tensors import Tensors
from silonorm.uplink.fixed_point import PIECE, pieces

_ZEROS = memoryview(bytes(8 * PIECE))
_AES_BLOCK = 16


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
        info = f"silonorm mask {min(site, peer)} {max(site, peer)} {context}"
        key = HKDF(SHA256(), 32, salt=None, info=info.encode()).derive(secret)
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
            if name in total:
                np.add(total[name], each.numpy(), out=total[name])
            else:
                total[name] = each.numpy().copy()
    return {name: torch.from_numpy(each) for name, each in total.items()}
