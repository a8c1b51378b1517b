"""Judges the finished image, so that a fault in its shades shows whatever caused it."""

from typing import Literal

import numpy as np

ShadeFault = Literal["black", "white", "few_levels"]

# On a scale of 0 to 255. 12 bits that are taken for 16 reach 16.
_DARK, _BRIGHT, _FEW_LEVELS = 38, 242, 20
# Below this many pixels, as in handwritten digits, a sound image may be white strokes in a few levels.
_SMALL = 32 * 32
# By the number of sides.
_SAMPLED_SIDE = {2: 512, 3: 64}


def shade_fault(shades: np.ndarray) -> ShadeFault | None:
    """Of an image or a volume, C × sides in [0, 1], before any resizing, which would make new levels."""
    sides = shades.shape[1:]
    sampled = (slice(None, None, max(1, side // _SAMPLED_SIDE[len(sides)])) for side in sides)
    levels = np.rint(shades[:, *sampled] * 255).astype(np.uint8)
    # Shares and not extremes, as lettering or a dead pixel says nothing of the rest.
    if (levels > _DARK).mean() < 0.01:
        return "black"
    if shades[0].size < _SMALL:
        return None
    # The background is left out: a white breast on black is white.
    if (levels[levels > _DARK] > _BRIGHT).mean() > 0.9:
        return "white"
    return "few_levels" if len(np.unique(levels)) <= _FEW_LEVELS else None
