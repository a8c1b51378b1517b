"""The volumes among a site's files: each NIfTI file, and each folder of DICOM slices."""

from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING

from silonorm.data.images.files import NIFTI_SUFFIXES, dicom_reader, file_format, named_cause, read_header
from silonorm.data.images.picture import Header, ImageError
from silonorm.data.images.store import ImageStore
from silonorm.data.volumes.nifti import read_nifti
from silonorm.data.volumes.volume import Volume

if TYPE_CHECKING:
    from pydicom import Dataset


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
        """Of a series, its first file's. A NIfTI file says nothing of its patient."""
        if is_nifti(name):
            return Header(1, 1, colour=False)
        if not (first := next(filter(self._is_dicom, self._files[name]), None)):
            raise ImageError("it is neither a NIfTI file nor a folder of DICOM slices")
        with self._store.open(first) as file:
            return read_header(file)

    def read(self, name: str) -> Volume:
        if is_nifti(name):
            with self._store.open(name) as file:
                return read_nifti(file)
        dicom_reader()
        from silonorm.data.volumes.series import stack

        with named_cause():
            return stack(self._slices(name))

    def _slices(self, name: str) -> Iterator["Dataset"]:
        for each in self.files(name):
            with self._store.open(each) as file:
                yield dicom_reader().read_dataset(file)

    def _is_dicom(self, name: str) -> bool:
        with self._store.open(name) as file:
            return file_format(file) == "dicom"
