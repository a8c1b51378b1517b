"""The images and volumes that a user names for prediction, each read as the model's training read its own."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import IO, Literal, NamedTuple

import numpy as np

from silonorm.core.errors import ConfigError, DataError
from silonorm.core.files import writing
from silonorm.core.settings import validate
from silonorm.data.check.reading import remarks
from silonorm.data.images.files import read_content, read_exam, read_header
from silonorm.data.images.picture import Header, ImageError, Placement
from silonorm.data.images.preprocessing import model_input, prepare, prepare_file
from silonorm.data.images.settings import ImageSettings
from silonorm.data.images.store import ImageStore, open_file
from silonorm.data.images.volume import Volume, prepare_volume, require_preparable
from silonorm.data.images.volume_files import DOUBTS, VolumeStore, is_nifti, read_nifti
from silonorm.results.model import TrainedModel, read_model


class LoadedImage(NamedTuple):
    pixels: np.ndarray
    remark: str | None
    header: Header
    exam: str | None
    placement: Placement
    content: bytes


class LoadedVolume(NamedTuple):
    pixels: np.ndarray
    affine: np.ndarray
    stored: Volume
    remark: str | None
    header: None = None
    exam: None = None


Loaded = LoadedImage | LoadedVolume


class Source(NamedTuple):
    name: str
    read: Callable[[], Loaded]

    def load(self) -> Loaded | str:
        """Or why it cannot be used."""
        try:
            return self.read()
        except ImageError as error:
            return str(error)


def sources(path: Path, settled: ImageSettings) -> list[Source]:
    """A folder or a zip stands for all that is in it."""
    is_volume = settled.kind == "volume"
    if not path.is_dir() and path.suffix.lower() != ".zip":
        if is_volume:
            return [Source(str(path), partial(_volume, partial(_nifti, path, settled), settled))]
        return [Source(str(path), partial(_image, partial(open_file, path), settled))]
    store = ImageStore(path)
    if is_volume:
        volumes = VolumeStore(store)
        reads = {
            name: partial(_volume, partial(volumes.read, name, settled), settled)
            for name in filter(volumes.holds_image, volumes.names)
        }
    else:
        reads = {
            name: partial(_image, partial(store.open, name), settled)
            for name in filter(store.holds_image, store.names)
        }
    if not reads:
        wanted = "NIfTI file or DICOM series" if is_volume else "DICOM, PNG, JPEG or TIFF file"
        raise ConfigError(f"{path} holds no {wanted}.")
    return [Source(str(path / name), read) for name, read in reads.items()]


def _image(open_it: Callable[[], IO[bytes]], settled: ImageSettings) -> Loaded:
    with open_it() as stream:
        header = read_header(stream)
        prepared = prepare(content := read_content(stream), settled)
        exam = read_exam(stream) if header.exam else None
    remark = remarks(header, prepared.flaws, settled)
    return LoadedImage(
        model_input(prepared.pixels, settled), remark, header, exam, prepared.placement, content
    )


def _nifti(path: Path, settled: ImageSettings) -> Volume:
    if not is_nifti(path.name):
        raise ImageError("the model takes volumes: a NIfTI file, or a folder of DICOM slices")
    with open_file(path) as file:
        return read_nifti(file, settled.version, partial(require_preparable, settled))


def _volume(read: Callable[[], Volume], settled: ImageSettings) -> Loaded:
    prepared = prepare_volume(stored := read(), settled)
    said = ["it has {}, so {}".format(*DOUBTS[doubt]) for doubt in stored.doubts]
    remark = "; ".join(filter(None, [*said, remarks(Header(1, 1, colour=False), prepared.flaws, settled)]))
    return LoadedVolume(model_input(prepared.pixels, settled), prepared.grid.affine, stored, remark or None)


class OutputFolder:
    """Gives each source a file whose path is the source's own, below what all of them share."""

    def __init__(self, folder: Path, flag: str, given: Sequence[Path], found: Sequence[Source]) -> None:
        if inside := next((path for path in given if folder.resolve().is_relative_to(path.resolve())), None):
            raise ConfigError(f"{flag} {folder} lies in {inside}, where its files would be scored next time.")
        with writing(folder):
            # Its files show patients.
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._folder = folder
        self._root = os.path.commonpath([_absolute(source).parent for source in found] or [Path.cwd()])

    def path(self, source: Source, ending: str) -> Path:
        return self._folder / f"{_absolute(source).relative_to(self._root)}{ending}"


def _absolute(source: Source) -> Path:
    return Path(os.path.normpath(Path(source.name).absolute()))


# The public way from an image file to a model's input.


def preprocess(
    image: Path | str | bytes,
    model: TrainedModel | Path | str | None = None,
    *,
    kind: Literal["auto", "plain", "mammogram", "volume"] | None = None,
    size: int | Sequence[int] | None = None,
    channels: int | None = None,
    spacing: float | Sequence[float] | None = None,
    window: Sequence[float] | Literal["percentiles"] | None = None,
    version: int | None = None,
) -> np.ndarray:
    """Channels × sides of float32 in [0, 1]: for a model or its folder, or by a study's `images:` keys."""
    given = {"kind": kind, "size": size, "channels": channels, "spacing": spacing, "window": window}
    keys = {key: value for key, value in (given | {"version": version}).items() if value}
    if model and keys:
        raise ConfigError(f"A model has its own image settings. Give it or {min(keys)}, not both.")
    if model:
        description = model.description if isinstance(model, TrainedModel) else read_model(Path(model))[1]
        settings = description.file_settings()
    else:
        settings = validate(ImageSettings, keys, None, "preprocess")
    if settings.kind == "volume":
        found = [] if isinstance(image, bytes) else sources(Path(image), settings.for_volumes())
        if len(found) != 1:
            raise ConfigError("Give the path of one NIfTI file, or of one folder of DICOM slices.")
        if isinstance(volume := found[0].load(), str):
            raise DataError(f"{found[0].name} cannot be used: {volume}.")
        return volume.pixels
    prepared, settled, _ = prepare_file(image if isinstance(image, bytes) else Path(image), settings)
    return model_input(prepared.pixels, settled)
