"""The volumes among a site's files: each NIfTI file, and each folder of DICOM slices."""

from collections import defaultdict
from functools import partial
from types import ModuleType

from silonorm.data.images.files import (
    IMPORTING,
    NIFTI_SUFFIXES,
    dicom_reader,
    file_format,
    named_cause,
    read_header,
)
from silonorm.data.images.picture import Header, ImageError
from silonorm.data.images.settings import ImageSettings
from silonorm.data.images.store import ImageStore
from silonorm.data.volumes.nifti import read_nifti
from silonorm.data.volumes.volume import Volume, require_preparable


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
            return _series().stack(openers, settled.version, admit)

    def _is_slice(self, name: str) -> bool:
        return self._is_dicom(name) and _series().look(partial(self._store.open, name)).is_slice

    def _is_dicom(self, name: str) -> bool:
        with self._store.open(name) as file:
            return file_format(file) == "dicom"


def _series() -> ModuleType:
    dicom_reader()
    with IMPORTING:
        from silonorm.data.volumes import series
    return series
