"""Volumes as NIfTI files and DICOM series."""

import gzip
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from pydicom import Dataset
from scipy import ndimage

from silonorm.core.files import atomic_path
from silonorm.data.images.dicom import (
    is_ct,
    is_inverted,
    modality_values,
    numbers,
    padding_of,
    read_dataset,
    read_tags,
    stored_pixels,
    text,
    texts,
)
from silonorm.data.images.files import (
    IMPORTING,
    NIFTI_SUFFIXES,
    file_format,
    named_cause,
    read_header,
)
from silonorm.data.images.picture import Header, ImageError, SliceGap
from silonorm.data.images.settings import ImageSettings
from silonorm.data.images.store import ImageStore
from silonorm.data.images.volume import Admit, Grid, Volume, require_preparable, require_size, shown_size

# Reads and writes NIfTI files.


# What a header may have wrong, and how the volume is then read.
DOUBTS = {
    "stale": ("an sform that contradicts the voxel sizes in pixdim", "pixdim and the qform are used"),
    "two": ("a qform and an sform of different orientations", "the sform is used"),
    "none": ("no orientation", "the axes are taken to point to the left, the front and the head"),
}
_MILLIMETRES = {"meter": 1000, "micron": 0.001}
_NIFTI_2_HEADER = 540
_GEOMETRY = (
    *("pixdim", "xyzt_units", "qform_code", "quatern_b", "quatern_c", "quatern_d"),
    *("qoffset_x", "qoffset_y", "qoffset_z", "sform_code", "srow_x", "srow_y", "srow_z"),
)


def read_nifti(file: IO[bytes], version: int, admit: Admit) -> Volume:
    with IMPORTING:
        import nibabel

    with named_cause():
        is_packed = file.read(2) == b"\x1f\x8b"
        file.seek(0)
        stream = gzip.GzipFile(fileobj=file) if is_packed else file
        start = stream.read(4)
        stream.seek(0)
        is_newer = _NIFTI_2_HEADER in (int.from_bytes(start, "little"), int.from_bytes(start, "big"))
        image = (nibabel.Nifti2Image if is_newer else nibabel.Nifti1Image).from_stream(stream)  # type: ignore[arg-type]
        if len(image.shape) < 3 or max(image.shape[3:], default=1) > 1:
            raise ImageError(f"it has the shape {shown_size(image.shape)}, and is no single volume")
        shape, header = image.shape[:3], image.header
        require_size(shape)
        affines, doubts = _affines(header) if version > 1 else ([image.affine], [])
        to_millimetres = np.diag([*[_MILLIMETRES.get(header.get_xyzt_units()[0], 1)] * 3, 1])
        grid, *others = (Grid(shape, to_millimetres @ affine) for affine in affines)
        if not _has_size(grid.affine):
            raise ImageError("its header gives the voxels no size")
        admit(grid)
        voxels = np.asarray(image.dataobj, np.float32).reshape(shape)
        return Volume(voxels, grid.affine, other_grids=others, doubts=doubts, nifti_header=header)


def _affines(header: Any) -> tuple[list[np.ndarray], list[str]]:
    """The one to trust first: the sform, unless pixdim contradicts it, as in MONAI and ITK."""
    from nibabel import aff2axcodes

    sform, sizes = header.get_sform(coded=True)[0], np.array(header.get_zooms()[:3])
    try:
        qform = header.get_qform(coded=True)[0]
    except ValueError:
        # Its quaternion is no rotation.
        qform = None
    forms = [form for form in (sform, qform) if form is not None and _has_size(form)]
    if not forms:
        return [header.get_best_affine()], ["none"]
    first, last = forms[0], forms[-1]
    lengths = np.linalg.norm(first[:3, :3], axis=0)
    voxel = abs(np.linalg.det(first))
    # Only the sform can hold a tilted gantry's shear, and pixdim is then measured across the slices.
    is_tilted = not np.isclose(voxel, lengths.prod(), 1e-3, 0) and np.isclose(voxel, sizes.prod(), 1e-3, 0)
    is_unset = len(forms) == 1 and (sizes == 1).all()
    if not (np.allclose(lengths, sizes, 1e-3, 0) or is_tilted or is_unset):
        return [last if len(forms) > 1 else first * [*(sizes / lengths), 1], first], ["stale"]
    return forms, ["two"] if aff2axcodes(first) != aff2axcodes(last) else []


def _has_size(affine: np.ndarray) -> bool:
    return bool(np.isfinite(affine).all() and np.linalg.det(affine))


def write_nifti(path: Path, voxels: np.ndarray, like: Volume) -> None:
    """With both of its forms, since viewers differ in which they read."""
    import nibabel

    is_newer = isinstance(like.nifti_header, nibabel.Nifti2Header)
    image = (nibabel.Nifti2Image if is_newer else nibabel.Nifti1Image)(voxels, None)
    header = image.header
    if like.nifti_header is not None:
        for field in _GEOMETRY:
            header[field] = like.nifti_header[field]
    else:
        header.set_xyzt_units("mm")
        header.set_sform(like.affine, "scanner")
        header.set_qform(like.affine, "scanner")
        if not like.grid.coincides(Grid(voxels.shape, header.get_qform())):
            # A qform cannot hold a shear.
            header.set_qform(None, "unknown")
    with atomic_path(path) as scratch:
        scratch.write_bytes(gzip.compress(image.to_bytes()))


# Stacks the slices of a DICOM series by their positions. Their names and numbers count for nothing.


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
        inversions.add(version > 1 and is_inverted(dataset))
    if len(inversions) > 1:
        raise ImageError("only some of its slices are inverted (MONOCHROME1)")
    volume = Volume(voxels, stacked.affine, inversions.pop(), is_ct(dataset))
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
    values = modality_values(stored, dataset).astype(np.float32)
    if version > 1 and (padding := padding_of(stored, dataset)) is not None:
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


# The volumes among a site's files: each NIfTI file, and each folder of DICOM slices.


def is_nifti(name: str) -> bool:
    return name.lower().endswith(NIFTI_SUFFIXES)


class VolumeStore:
    def __init__(self, store: ImageStore) -> None:
        self._store = store
        self._files: dict[str, list[str]] = defaultdict(list)
        for name in store.names:
            self._files[name if is_nifti(name) else name.rpartition("/")[0] or "."].append(name)
        self.names = sorted(self._files)

    def holds_image(self, name: str) -> bool:
        return is_nifti(name) or any(map(self._is_dicom, self._files[name]))

    def files(self, name: str) -> list[str]:
        return [name] if is_nifti(name) else list(filter(self._is_dicom, self._files[name]))

    def header(self, name: str) -> Header:
        """Of a series, its first slice's. A NIfTI file says nothing of its patient."""
        if is_nifti(name):
            return Header(1, 1, colour=False)
        if not (first := next(filter(self._is_dicom, self._files[name]), None)):
            raise ImageError("it is neither a NIfTI file nor a folder of DICOM slices")
        with named_cause():
            slices = (each for each in self._files[name] if self._is_slice(each))
            first = next(slices, first)
        with self._store.open(first) as file:
            return read_header(file)

    def read(self, name: str, settled: ImageSettings) -> Volume:
        """Refuses by the headers alone what could not be prepared."""
        admit = partial(require_preparable, settled)
        if is_nifti(name):
            with self._store.open(name) as file:
                return read_nifti(file, settled.version, admit)
        openers = [partial(self._store.open, each) for each in self.files(name)]
        with named_cause():
            return stack(openers, settled.version, admit)

    def _is_slice(self, name: str) -> bool:
        return self._is_dicom(name) and look(partial(self._store.open, name)).is_slice

    def _is_dicom(self, name: str) -> bool:
        with self._store.open(name) as file:
            return file_format(file) == "dicom"
