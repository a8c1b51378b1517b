"""Reads and writes NIfTI files."""

import gzip
from pathlib import Path
from typing import IO

import numpy as np

from silonorm.core.files import atomic_path
from silonorm.data.images.files import IMPORTING, named_cause
from silonorm.data.images.picture import ImageError
from silonorm.data.volumes.volume import Volume, require_size

_MILLIMETRES = {"meter": 1000, "micron": 0.001}
_NIFTI_2_HEADER = 540


def read_nifti(file: IO[bytes]) -> Volume:
    """The header's size is checked before a voxel is unpacked."""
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
            raise ImageError(f"it has the shape {' × '.join(map(str, image.shape))}, and is no single volume")
        require_size(image.shape)
        affine = np.array(image.affine)
        affine[:3] *= _MILLIMETRES.get(image.header.get_xyzt_units()[0], 1)
        if not abs(np.linalg.det(affine)) > 0:
            raise ImageError("its header gives the voxels no size")
        return Volume(np.asarray(image.dataobj, np.float32).reshape(image.shape[:3]), affine)


def write_nifti(path: Path, volume: Volume) -> None:
    import nibabel

    image = nibabel.Nifti1Image(volume.voxels, volume.affine)
    image.header.set_xyzt_units("mm")
    with atomic_path(path) as scratch:
        scratch.write_bytes(gzip.compress(image.to_bytes()))
