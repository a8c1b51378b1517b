"""Stacks the slices of a DICOM series by their positions. Their names and numbers count for nothing."""

from collections.abc import Callable, Sequence
from typing import IO, NamedTuple

import numpy as np
from pydicom import Dataset
from scipy import ndimage

from silonorm.data.images.dicom import tones
from silonorm.data.images.dicom.codecs import stored_pixels
from silonorm.data.images.dicom.reader import read_dataset, read_header, read_tags
from silonorm.data.images.dicom.tags import numbers, text, texts
from silonorm.data.images.picture import ImageError, SliceGap
from silonorm.data.volumes.volume import Admit, Grid, Volume, require_size

Opener = Callable[[], IO[bytes]]

# DICOM's axes point to the patient's left and back.
_TO_RAS = np.diag([-1.0, -1, 1, 1])
# In millimetres. Positions are often rounded to a tenth.
_ROUNDING = 0.11
# A step this many times its neighbours lacks a slice.
_GAP = 1.5


class _File(NamedTuple):
    open: Opener
    series: str
    kind: str
    # A picture that has a place in the patient, and still is no slice of the scan.
    is_extra: bool
    # Its position, its two directions and its pixel spacing: 3 + 6 + 2 numbers.
    geometry: np.ndarray | None
    layout: tuple[int, ...]

    @property
    def is_slice(self) -> bool:
        return self.geometry is not None and not self.is_extra


def look(opener: Opener) -> _File:
    with opener() as file:
        tags = read_tags(file)
    parts = [
        numbers(tags, key) for key in ("ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing")
    ]
    geometry = np.concatenate(parts)
    is_placed = list(map(len, parts)) == [3, 6, 2] and np.isfinite(geometry).all() and "Rows" in tags
    return _File(
        opener,
        text(tags, "SeriesInstanceUID"),
        text(tags, "SOPClassUID") or text(tags.file_meta, "MediaStorageSOPClassUID"),
        "LOCALIZER" in texts(tags, "ImageType") or text(tags, "Modality") in ("RTDOSE", "SEG"),
        geometry if is_placed else None,
        tuple(tags.get(key) or 0 for key in ("Columns", "Rows", "SamplesPerPixel")),
    )


def stack(openers: Sequence[Opener], version: int, admit: Admit) -> Volume:
    """Indexed by column, row and slice."""
    slices = _slices(list(map(look, openers)))
    geometry = np.array([each.geometry for each in slices])
    across, down, spacing = np.split(geometry[-1, 3:], [3, 6])
    normal = np.cross(across, down)
    order = np.argsort(geometry[:, :3] @ normal)
    positions = geometry[order, :3]
    heights = (positions - positions[0]) @ normal
    _require_whole(np.diff(heights))

    def grid(count: int, step: np.ndarray) -> Grid:
        axes = np.column_stack([across * spacing[1], down * spacing[0], step, positions[0]])
        return Grid((*slices[0].layout[:2], count), _TO_RAS @ np.vstack([axes, [0, 0, 0, 1]]))

    # Not along the normal, since a tilted gantry shears the volume.
    span = positions[-1] - positions[0]
    aside = np.linalg.norm(positions - positions[0] - np.outer(heights / heights[-1], span), axis=1).max()
    if version > 1 and aside > max(2 * spacing.max(), _ROUNDING):
        raise ImageError(f"its slices lie up to {aside:.3g} mm to the side of each other")
    places = _even_places(heights, version)
    count = len(slices) if places is None else len(places)
    stacked = grid(count, span / (count - 1))
    require_size(stacked.shape)
    admit(stacked)

    voxels = np.empty((*stacked.shape[:2], len(slices)), np.float32, "F")
    inversions = set()
    for place, index in enumerate(order):
        with slices[index].open() as file:
            dataset = read_dataset(file)
        voxels[..., place] = _values(dataset, version).T
        inversions.add(version > 1 and tones.is_inverted(dataset))
    if len(inversions) > 1:
        raise ImageError("only some of its slices are inverted (MONOCHROME1)")
    volume = Volume(voxels, stacked.affine, inversions.pop(), tones.is_ct(dataset))
    if places is None:
        return volume
    # Converters that assume even steps take the mean one or the first.
    others = [grid(len(slices), step) for step in (span / (len(slices) - 1), positions[1] - positions[0])]
    nearest = np.rint(places).astype(int).tolist()
    return volume._replace(voxels=_between(voxels, places), other_grids=others, stored_slices=nearest)


def _slices(files: list[_File]) -> list[_File]:
    """Without what lies beside them: localisers, reports, presentation states, contours and the like."""
    slices = [each for each in files if each.is_slice]
    kinds, series = {each.kind for each in slices}, {each.series for each in slices}
    if len(series) > 1:
        raise ImageError("the folder holds several series; give each its own")
    for each in files:
        is_of_the_scan = not slices or (each.kind in kinds and each.series in (*series, ""))
        if is_of_the_scan and each.geometry is None and not each.is_extra:
            with each.open() as file:
                # It names a likelier cause, such as several frames.
                read_header(file)
            raise ImageError("a slice lacks its position, orientation or pixel spacing")
    if len(slices) < 2:
        raise ImageError("it has fewer than two slices")
    spread = np.ptp(np.array([each.geometry for each in slices]), axis=0)
    if len({each.layout for each in slices}) > 1 or spread[3:9].max() > 0.01 or spread[9:].max() > 0.001:
        raise ImageError("its slices differ in size or orientation")
    if slices[0].layout[2] != 1:
        raise ImageError("its slices are in colour")
    return slices


def _values(dataset: Dataset, version: int) -> np.ndarray:
    stored = stored_pixels(dataset)
    values = tones.modality_values(stored, dataset).astype(np.float32)
    if version > 1 and (padding := tones.padding_of(stored, dataset)) is not None:
        values[padding] = np.nan
    return values


def _require_whole(steps: np.ndarray) -> None:
    """A scan may change its step for a stretch of three or more. A shorter stretch of long ones is a gap."""
    if steps.min() <= max(0.1 * np.quantile(steps, 0.5, method="lower"), 1e-3):
        raise ImageError("two of its slices lie at one position, as with a copy or several phases")
    usual = ndimage.grey_opening(np.pad(steps, 2, "minimum"), size=3)[2:-2]
    if (odd := np.flatnonzero(steps > _GAP * usual)).size:
        at = odd[0]
        raise SliceGap(
            f"after slice {at + 1} comes a step of {steps[at]:.3g} mm, where {usual[at]:.3g} mm is usual"
        )


def _even_places(heights: np.ndarray, version: int) -> np.ndarray | None:
    """Where even slices at the finer step lie among these, as fractional indices. None if they are even."""
    steps = np.diff(heights)
    drift = np.abs(heights - np.linspace(0, heights[-1], len(heights))).max()
    usual = np.quantile(steps, 0.5, method="lower")
    passed_as_even = version == 1 and np.abs(steps - usual).max() <= 0.25 * usual
    if passed_as_even or drift <= max(0.05 * steps.mean(), _ROUNDING):
        return None
    count = round(heights[-1] / np.quantile(steps, 0.1, method="lower")) + 1
    return np.interp(np.linspace(0, heights[-1], count), heights, np.arange(len(heights)))


def _between(voxels: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Linearly, along the last axis."""
    result = np.empty((*voxels.shape[:2], len(places)), np.float32, "F")
    for index, place in enumerate(places):
        below, above = voxels[..., int(place)], voxels[..., int(np.ceil(place))]
        result[..., index] = below + place % 1 * (above - below)
    return result
