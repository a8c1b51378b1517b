"""Reads and writes NIfTI files."""

import gzip
from pathlib import Path
from typing import IO, Any

import numpy as np

from silonorm.core.files import atomic_path
from silonorm.data.images.files import IMPORTING, named_cause
from silonorm.data.images.picture import ImageError
from silonorm.data.volumes.volume import Admit, Grid, Volume, require_size, shown_size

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
