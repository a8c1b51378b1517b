"""The targets of `task: segmentation`: each row's mask, held against its image and brought to its grid."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from silonorm.core.seeds import random_stream
from silonorm.data.checks import problems
from silonorm.data.checks.joining import Located
from silonorm.data.checks.problems import Kind
from silonorm.data.checks.reading import ExportReader
from silonorm.data.checks.samples import Sample, samples_of
from silonorm.data.checks.targets import TargetReader
from silonorm.data.checks.volume_reading import VolumeEntry
from silonorm.data.images.array_cache import CachedArray, Made, cached_array
from silonorm.data.images.cache import Entry, ImageCache
from silonorm.data.images.names import FileIndex, ImagePattern, shown
from silonorm.data.images.picture import ImageError
from silonorm.data.images.settings import ImageSettings
from silonorm.data.masks import DEFAULT_CLASSES, MAX_CLASSES, Masks, class_of_value, read_mask
from silonorm.data.sheets.label_sheet import Row, Sheet
from silonorm.data.spelling import is_blank, label_key
from silonorm.data.volumes.nifti import read_nifti
from silonorm.data.volumes.store import is_nifti
from silonorm.data.volumes.volume import Volume, resampled

# Of a structure's voxels, for patches to be laid on.
_POINTS = 256

NO_MASK = Kind("error", "row{s} without one mask file", "Add the files or correct `columns.mask`", True)
BLANK_MASK = Kind(
    "warning", "row{s} with a blank mask, left out", "Where there is nothing to mark, give an empty mask"
)
UNUSABLE_MASK = Kind("error", "mask{s} that cannot be used", "Save each again, on its image's own grid", True)
FOREIGN_VALUE = Kind(
    "error",
    "mask{s} with values outside the classes",
    "List all classes in the study, or map the values under `classes`. JPEG and smoothing add false values",
    True,
)
REORIENTED = Kind(
    "warning",
    "mask{s} stored in another orientation than the image",
    "They are turned by their headers. Look at them with `silonorm preview`",
)
VANISHED = Kind(
    "warning",
    "mask{s} with a structure that is lost in preprocessing",
    "Raise images.size, or lower images.spacing",
)


class MaskFiles(TargetReader):
    def columns(self) -> tuple[list[str], list[str]]:
        return self._pattern.columns, []

    @property
    def _pattern(self) -> ImagePattern:
        return ImagePattern(self.site_file.columns.mask or "mask")

    def own_files(self, sheet: Sheet, names: Sequence[str]) -> Collection[str]:
        wanted = {self._pattern.fill(row.cells) for row in sheet.rows}
        index = FileIndex(names, wanted)
        self._files = {name: index.find(name) for name in wanted if not is_blank(name)}
        return {file for files in self._files.values() for file in files}

    def samples(self, sheet: Sheet, located: list[Located]) -> list[Sample]:
        self.classes = self.classes or tuple(self.site_file.classes or DEFAULT_CLASSES)
        numbers: dict[str, int] = {}

        def number_of(row: Row) -> int | None:
            wanted = self._pattern.fill(row.cells)
            if wanted not in self._files:
                self.findings.add_once(BLANK_MASK, row.place)
            elif len(self._files[wanted]) != 1:
                self.findings.add_once(NO_MASK, f"{shown(wanted)} ({row.place})")
            else:
                return numbers.setdefault(self._files[wanted][0], len(numbers))
            return None

        samples = samples_of(self.site_file, sheet, located, number_of, self.findings)
        files = list(numbers)
        self._mask_of = {sample.name: files[sample.label] for sample in samples}
        return samples

    def completed(
        self, samples: list[Sample], entries: Mapping[str, Any], settled: ImageSettings, reader: ExportReader
    ) -> list[Sample]:
        def fill(name: str) -> CachedArray:
            try:
                return _cached_mask(reader.cache, self._mask_of[name], entries[name], settled)
            except ImageError as error:
                raise ImageError(f"{self._mask_of[name]}: {error}") from None

        self._arrays = dict(reader.each(fill, [sample.name for sample in samples], "masks", UNUSABLE_MASK))
        self._tables: dict[str, np.ndarray] = {}
        mapped = self._mapped()
        known, kept = class_of_value(self.label_names, mapped), []
        for sample in (sample for sample in samples if sample.name in self._arrays):
            notes, mask = self._arrays[sample.name].notes, self._mask_of[sample.name]
            foreign = [value for value in notes["values"] if value not in known]
            # 1 and 255 each mean the foreground, but not in one mask.
            if foreign or (len(notes["values"]) > len(self.label_names) and not mapped):
                listed = ", ".join(f"{value:g}" for value in (foreign or notes["values"])[:5])
                self.findings.add(FOREIGN_VALUE, f"{mask} has {listed}")
                continue
            self._tables[sample.name] = table = np.array(
                [known[value] for value in notes["values"]], np.uint8
            )
            for kind, applies in (
                (REORIENTED, notes["reoriented"]),
                (VANISHED, set(table) - {0, *table[notes["left"]]}),
            ):
                if applies:
                    self.findings.add(kind, mask)
            kept.append(replace(sample, label=int(table[notes["left"]].max())))
        return kept

    def shown(self, sample: Sample) -> Collection[int]:
        """Only an empty mask counts for the background."""
        return set(self._tables[sample.name][self._arrays[sample.name].notes["left"]].tolist()) - {0} or {0}

    def _mapped(self) -> dict[int, int]:
        """From `classes: {tumour: [2, 3]}` in the site file. A list of names gives the values in order."""
        own, places = (
            self.site_file.classes or {},
            {label_key(name): i for i, name in enumerate(self.label_names)},
        )
        if tuple(map(label_key, own)) == tuple(places) and all(own[name] == (name,) for name in own):
            return {}
        mapped: dict[int, int] = {}
        for place, (name, values) in enumerate(own.items()):
            keys = (
                [str(place)]
                if values == (name,)
                else [label_key(part) for value in values for part in value.split(",")]
            )
            if label_key(name) in places and all(map(str.isdecimal, keys)):
                mapped |= dict.fromkeys(map(int, keys), places[label_key(name)])
            else:
                self.findings.add_once(
                    problems.FOREIGN_CLASS,
                    f"{name!r} must be one of {', '.join(self.label_names)}, with whole numbers",
                )
        return mapped

    def targets(self, samples: Sequence[Sample]) -> Any:
        return Masks(
            [self._arrays[each.name] for each in samples], [self._tables[each.name] for each in samples]
        )


def _cached_mask(
    cache: ImageCache, name: str, image: Entry | VolumeEntry, settled: ImageSettings
) -> CachedArray:
    def make() -> Made:
        with cache.store.open(name) as file:
            if is_nifti(name) != isinstance(image, VolumeEntry):
                raise ImageError("a volume's mask, and no other, must be a NIfTI file")
            stored = read_nifti(file) if is_nifti(name) else Volume(read_mask(file), np.eye(4))
        # Some programs scale whole numbers as they save them.
        rounded = stored.voxels.round(2) if stored.voxels.dtype.kind == "f" else stored.voxels
        values = np.unique(rounded)
        if len(values) > MAX_CLASSES + 1 or not np.isfinite(values).all():
            raise ImageError(f"it has {len(values):,} values, as an image has and no mask")
        codes = np.searchsorted(values, rounded).astype(np.uint8)
        if isinstance(image, VolumeEntry):
            placed, reoriented = _on_the_volume(
                Volume(codes[None], stored.affine), image, is_nifti(image.name)
            )
        else:
            placed, reoriented = _on_the_image(codes, image, settled), False
        # Outside a cropped image is background, which a mask that is full to its edges does not hold.
        values = np.r_[values, [0] * bool((placed < 0).any() and values[0])]
        placed = np.where(placed < 0, np.argmax(values == 0), placed).astype(np.uint8)
        marked = (
            np.flatnonzero(values.astype(bool)[placed])
            if isinstance(image, VolumeEntry)
            else np.zeros(0, int)
        )
        chosen = random_stream("points").choice(marked, min(len(marked), _POINTS), replace=False)
        points = np.transpose(np.unravel_index(chosen, placed.shape[1:])).tolist()
        notes = {"values": values.tolist(), "left": np.unique(placed).tolist(), "reoriented": reoriented}
        return placed, notes | {"points": points}

    where = (
        (image.array.path.stem, is_nifti(image.name)) if isinstance(image, VolumeEntry) else image.placement
    )
    return cached_array(
        cache, [name], f"mask {where} {settled.shape if isinstance(image, Entry) else ''}", make
    )


def _on_the_image(codes: np.ndarray, image: Entry, settled: ImageSettings) -> np.ndarray:
    _require_shape(codes.shape, image.placement.stored_shape)
    return image.placement.on_input(codes, settled.shape or (), outside=-1)[None]


def _on_the_volume(mask: Volume, image: VolumeEntry, has_own_order: bool) -> tuple[np.ndarray, bool]:
    """A DICOM series has no order of axes that a mask could be held to."""
    own, theirs = mask.grid, image.grid("stored")
    if not own.upright().coincides(theirs.upright()):
        _require_shape(own.shape, theirs.shape)
        raise ImageError("its header gives it another orientation, spacing or position than its image")
    return resampled(mask, image.grid("prepared"), "nearest").astype(
        np.int16
    ), has_own_order and not own.coincides(theirs)


def _require_shape(own: Sequence[int], theirs: Sequence[int]) -> None:
    if tuple(own) != tuple(theirs):
        sizes = (" × ".join(map(str, shape)) for shape in (own, theirs))
        how = "orientation" if sorted(own) == sorted(theirs) else "size"
        raise ImageError("it has another {} than its image, {} against {}".format(how, *sizes))
