"""Where the model's input lies in the stored image, so that findings can be drawn on the original."""

from dataclasses import dataclass
from typing import Any, NamedTuple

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

    def as_json(self) -> list[Any]:
        windows = ([[axis.start, axis.stop] for axis in window] for window in (self.source, self.target))
        return [self.stored_shape, self.quarter_turns, self.mirrored, *windows]

    @classmethod
    def from_json(cls, content: list[Any]) -> "Placement":
        shape, turns, mirrored, *windows = content
        source, target = ((slice(*rows), slice(*columns)) for rows, columns in windows)
        return cls(tuple(shape), turns, mirrored, source, target)

    def on_input(self, classes: np.ndarray, shape: tuple[int, ...], outside: int) -> np.ndarray:
        """From a whole number for each stored pixel. Each pixel of the input takes the one at its centre."""
        placed = np.full(shape, outside, np.int16)
        target = placed[self.target]
        seen = Image.fromarray(np.ascontiguousarray(self._seen(classes)))
        target[:] = np.asarray(seen.resize((target.shape[1], target.shape[0]), Image.Resampling.NEAREST))
        return placed

    def _seen(self, stored: np.ndarray) -> np.ndarray:
        """A view, through which the stored values can be written too."""
        upright = np.rot90(stored, self.quarter_turns)
        return (upright[:, ::-1] if self.mirrored else upright)[self.source]

    def on_original(self, values: np.ndarray) -> np.ndarray:
        """From a value for each pixel of the model's input. What the model did not see gets 0."""
        original = np.zeros(self.stored_shape, np.float32)
        seen = self._seen(original)
        part = Image.fromarray(values[self.target].astype(np.float32))
        seen[:] = np.asarray(part.resize((seen.shape[1], seen.shape[0]), Image.Resampling.BILINEAR))
        return original
