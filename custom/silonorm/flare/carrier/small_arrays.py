"""Small arrays, and all of a small message, travel inside it. FLARE has the receiver fetch others in chunks.

Chunks keep memory low for a large model, but their round trips would double the time of a small one's round.
"""

from typing import Any

import numpy as np
from nvflare.fuel.utils import fobs

MAX_BYTES = 256 << 10


class SmallArray(np.ndarray):
    """An ordinary array to filters. FLARE's serialiser goes by the exact type."""


class SmallArrayDecomposer(fobs.Decomposer):
    def supported_type(self) -> type:
        return SmallArray

    def decompose(self, target: SmallArray, manager: Any = None) -> list[Any]:
        return [target.dtype.str, list(target.shape), target.tobytes()]

    def recompose(self, data: list[Any], manager: Any = None) -> np.ndarray:
        dtype, shape, values = data
        return np.frombuffer(bytearray(values), dtype).reshape(shape)


def marked_if_small(array: np.ndarray, in_small_message: bool) -> np.ndarray:
    return array.view(SmallArray) if in_small_message or array.nbytes <= MAX_BYTES else array


fobs.register(SmallArrayDecomposer)
