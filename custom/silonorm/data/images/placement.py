"""Where the model's input lies in the stored image, so that findings can be drawn on the original."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image

Window = tuple[slice, slice]
WHOLE: Window = (slice(None), slice(None))


class Cutout(NamedTuple):
    """The part of an upright image that the model is to see."""

    shades: np.ndarray
    # False if a breast was looked for in vain.
    found: bool = True
    mirrored: bool = False
    window: Window = WHOLE


@dataclass(frozen=True)
class Placement:
    """The stored image is turned, mirrored and cut to `source`, which is resized to `target` of the input."""

    stored_shape: tuple[int, ...]
    quarter_turns: int = 0
    mirrored: bool = False
    source: Window = WHOLE
    target: Window = WHOLE

    def on_original(self, values: np.ndarray) -> np.ndarray:
        """From a value for each pixel of the model's input. What the model did not see gets 0."""
        original = np.zeros(self.stored_shape, np.float32)
        upright = np.rot90(original, self.quarter_turns)
        seen = (upright[:, ::-1] if self.mirrored else upright)[self.source]
        part = Image.fromarray(values[self.target].astype(np.float32))
        seen[:] = np.asarray(part.resize((seen.shape[1], seen.shape[0]), Image.Resampling.BILINEAR))
        return original
