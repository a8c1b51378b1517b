"""Stacks the slices of a DICOM series by their positions. Their names and numbers count for nothing."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from pydicom import Dataset
from pydicom.pixels import apply_modality_lut

from silonorm.data.images.dicom.codecs import stored_pixels
from silonorm.data.images.dicom.tags import numbers, text
from silonorm.data.images.picture import ImageError, SliceGap
from silonorm.data.volumes.volume import Volume, require_size

# DICOM's axes point to the patient's left and back.
_TO_RAS = np.diag([-1.0, -1, 1, 1])
# Of the usual step between slices. Positions are often rounded to a tenth of a millimetre.
_UNEVEN = 0.25


class _Slice(NamedTuple):
    position: np.ndarray
    values: np.ndarray


def stack(datasets: Iterable[Dataset]) -> Volume:
    """Indexed by column, row and slice."""
    slices: list[_Slice] = []
    series, layouts = set(), set()
    for dataset in datasets:
        position, directions, spacing = (
            np.array(numbers(dataset, key))
            for key in ("ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing")
        )
        if (len(position), len(directions), len(spacing)) != (3, 6, 2) or np.isnan(
            [*position, *directions, *spacing]
        ).any():
            raise ImageError("a slice lacks its position, orientation or pixel spacing")
        series.add(text(dataset, "SeriesInstanceUID"))
        if len(series) > 1:
            raise ImageError("the folder holds several series; give each its own")
        layouts.add(
            (
                dataset.Rows,
                dataset.Columns,
                dataset.SamplesPerPixel,
                *directions.round(2) + 0,
                *spacing.round(3),
            )
        )
        if len(layouts) > 1 or dataset.SamplesPerPixel != 1:
            raise ImageError(
                "its slices differ in size or orientation, as a localiser does, or are in colour"
            )
        require_size((dataset.Columns, dataset.Rows, len(slices) + 1))
        slices.append(
            _Slice(position, apply_modality_lut(stored_pixels(dataset), dataset).astype(np.float32).T)
        )
    if len(slices) < 2:
        raise ImageError("it has fewer than two slices")

    along_row, down_column = directions[:3] * spacing[1], directions[3:] * spacing[0]
    normal = np.cross(directions[:3], directions[3:])
    slices.sort(key=lambda each: float(each.position @ normal))
    _require_even([float(each.position @ normal) for each in slices])
    # Not the normal, since a tilted gantry shears the volume.
    step = (slices[-1].position - slices[0].position) / (len(slices) - 1)
    affine = np.vstack([np.column_stack([along_row, down_column, step, slices[0].position]), [0, 0, 0, 1]])
    return Volume(np.stack([each.values for each in slices], axis=-1), _TO_RAS @ affine)


def _require_even(heights: list[float]) -> None:
    steps = np.diff(heights)
    usual = np.quantile(steps, 0.5, method="lower")
    if steps.min() <= max(_UNEVEN * usual, 1e-3):
        raise ImageError("two of its slices lie at one position, as with a copy or several phases")
    if (odd := np.flatnonzero(abs(steps - usual) > _UNEVEN * usual)).size:
        raise SliceGap(
            f"after slice {odd[0] + 1} comes a step of {steps[odd[0]]:.3g} mm, where {usual:.3g} mm is usual"
        )
