"""Ids in a form that can be compared and cached without being written out."""

import hashlib
import re

from silonorm.data.spelling import fold, is_blank, without_leading_zeros

# What anonymisers and technicians write for everybody.
_PLACEHOLDER = re.compile(r"anon[a-z]*|unknown|none|no ?id|removed|de-?identified|patient|test|0|[x*]+")


def id_digest(text: str) -> str | None:
    """Equal for two spellings of one id. None if it identifies nobody."""
    key = without_leading_zeros(fold(text))
    if is_blank(key) or _PLACEHOLDER.fullmatch(key):
        return None
    return hashlib.sha256(key.encode(errors="replace")).hexdigest()[:16]
