"""Finds the breast in a mammogram: the largest thick region that is brighter than the background."""

import numpy as np
from scipy import ndimage

from silonorm.data.images.placement import Cutout

# The outline is found on a grid of about this many cells along the longer side.
_GRID = 256
# Shades, where the background is 0 and the breast's median is 1.
_LABEL = 0.4
_TISSUE = 0.1
_FAINT = 0.03
# Shares of the longer side. Lettering and film edges are thinner than _THIN. Faint skin and the nipple are
# followed as far as _REACH from the tissue.
_THIN = 0.045
_REACH = 0.035
_MARGIN = 0.01
# Shares of the area.
_LEAST_BACKGROUND = 0.06
_LEAST_BREAST = 0.02


def isolate_breast(shades: np.ndarray) -> Cutout:
    """The breast on black, cropped, with the chest wall on the left.

    An image with no clear breast, such as a patch or a negative, comes back whole.
    """
    cell = -(-max(shades.shape) // _GRID)
    outline = _outline(_coarse(shades, cell))
    mirrored = outline is not None and bool(
        ndimage.center_of_mass(outline)[1] + 0.5 > shades.shape[1] / cell / 2
    )
    if mirrored:
        # The grid starts at the left edge. Starting again gives a mirror image exactly the same outline.
        shades = shades[:, ::-1]
        outline = _outline(_coarse(shades, cell))
    if outline is None:
        return Cutout(shades, False, mirrored)
    rows, columns = ndimage.find_objects(outline.astype(np.int8))[0]
    window = slice(rows.start * cell, rows.stop * cell), slice(columns.start * cell, columns.stop * cell)
    crop = shades[window]
    inside = outline[rows, columns].repeat(cell, 0).repeat(cell, 1)
    return Cutout(crop * inside[: crop.shape[0], : crop.shape[1]], True, mirrored, window)


def _coarse(shades: np.ndarray, cell: int) -> np.ndarray:
    padded = np.pad(shades, [(0, -side % cell) for side in shades.shape], mode="edge")
    return padded.reshape(-1, cell, padded.shape[1]).mean(1).reshape(len(padded) // cell, -1, cell).mean(2)


def _outline(grid: np.ndarray) -> np.ndarray | None:
    background = _commonest(grid[grid <= (grid.min() + grid.mean()) / 2])
    breast = grid > grid.mean()
    # Labels brighten the first guess. Each pass measures only the breast, until they no longer count.
    for _ in range(4):
        contrast = np.median(grid[breast]) - background if breast.any() else 0
        if contrast <= 0:
            return None
        level = (grid - background) / contrast
        breast = _largest(_thick(level > _TISSUE))
    if breast.mean() < _LEAST_BREAST or (abs(level) < _FAINT).mean() < _LEAST_BACKGROUND:
        return None
    regions, _ = ndimage.label(level > _TISSUE)
    labels = np.setdiff1d(regions[level > _LABEL], regions[breast])
    detached = ndimage.binary_dilation(np.isin(regions, labels), iterations=2) & ~breast
    with_skin = ndimage.binary_propagation(
        breast, mask=_around(breast, _REACH) & (level > _FAINT) & ~detached
    )
    return ndimage.binary_fill_holes(_around(with_skin, _MARGIN) & ~detached)


def _commonest(shades: np.ndarray) -> float:
    """Not the darkest: a black frame may surround a grey background."""
    bins = np.rint(shades * 255).astype(np.int64)
    return float(np.median(shades[bins == np.bincount(bins).argmax()]))


def _around(mask: np.ndarray, share: float) -> np.ndarray:
    return ndimage.distance_transform_edt(~mask) <= max(1, share * max(mask.shape))


def _thick(mask: np.ndarray) -> np.ndarray:
    """A morphological opening. Beyond the image is background, so a strip along an edge is thin too."""
    size = int(_THIN * max(mask.shape)) | 1
    return ndimage.maximum_filter(ndimage.minimum_filter(mask, size, mode="constant"), size)


def _largest(mask: np.ndarray) -> np.ndarray:
    regions, count = ndimage.label(mask)
    return regions == 1 + np.bincount(regions[mask])[1:].argmax() if count else mask
