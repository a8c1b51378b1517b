"""Random streams named by what they are for, so that no restart or order of replies changes them."""

import hashlib
import json

import numpy as np


def derive_seed(*names: int | str) -> int:
    """A 63-bit seed from, say, (study seed, "batches", site, round)."""
    digest = hashlib.sha256(json.dumps(names).encode()).digest()
    return int.from_bytes(digest[:8]) >> 1


def random_stream(*names: int | str) -> np.random.Generator:
    return np.random.default_rng(derive_seed(*names))
