"""Reads a DICOM file, with or without its preamble."""

import zlib
from contextlib import suppress
from datetime import date
from typing import IO

import pydicom
from pydicom import Dataset, uid
from pydicom.filereader import _read_file_meta_info, read_preamble
from pydicom.pixels import apply_color_lut

from silonorm.data.images.dicom.codecs import stored_pixels
from silonorm.data.images.dicom.mammography import laterality, quarter_turns, special_kinds, view_position
from silonorm.data.images.dicom.tags import text
from silonorm.data.images.dicom.tones import grey_levels
from silonorm.data.images.identifiers import id_digest
from silonorm.data.images.picture import (
    MAX_FILE_BYTES,
    SUBGROUP_TAGS,
    Header,
    ImageError,
    Picture,
    channels_first,
    digest_pixels,
    multi_frame_error,
    stretch,
)

_GREY = ("MONOCHROME1", "MONOCHROME2")
_EXAM_IDS = ("StudyInstanceUID", "AccessionNumber")
# Deflate packs at most about 1,000 bytes into one, so a chunk this small unpacks to 64 MiB at most.
_DEFLATED_CHUNK = 1 << 16


def read_header(file: IO[bytes]) -> Header:
    return _header(read_tags(file))


def read_tags(file: IO[bytes]) -> Dataset:
    return _read(file, stop_before_pixels=True)


def read_exam(file: IO[bytes]) -> str:
    """For people to read, where a header holds only digests."""
    dataset = read_tags(file)
    return next((str(dataset.get(key)) for key in _EXAM_IDS[::-1] if id_digest(text(dataset, key))), "")


def read_dataset(file: IO[bytes]) -> Dataset:
    """With whole pixel data, of one frame."""
    dataset = _read(file, stop_before_pixels=False)
    if not any(name in dataset for name in ("PixelData", "FloatPixelData", "DoubleFloatPixelData")):
        raise ImageError("its pixel data are missing or truncated")
    _header(dataset)
    _check_length(dataset)
    return dataset


def read_picture(file: IO[bytes], version: int) -> Picture:
    dataset = read_dataset(file)
    colour = dataset.PhotometricInterpretation not in _GREY
    stored = stored_pixels(dataset)
    if not colour:
        shades, stretched = grey_levels(stored, dataset, version)
        return Picture(shades[None], stretched, digest_pixels(stored), quarter_turns(dataset))
    bits = dataset.BitsStored
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        stored = apply_color_lut(stored, dataset)[..., :3]
        bits = 8 * stored.itemsize
    return Picture(
        channels_first(stretch(stored, 0, 2**bits - 1)), False, digest_pixels(stored), quarter_turns(dataset)
    )


def _read(file: IO[bytes], stop_before_pixels: bool) -> Dataset:
    read_preamble(file, force=True)  # type: ignore[arg-type]
    if _read_file_meta_info(file).get("TransferSyntaxUID") == uid.DeflatedExplicitVRLittleEndian:  # type: ignore[arg-type]
        _check_inflated_size(file)
    file.seek(0)
    dataset = pydicom.dcmread(file, stop_before_pixels=stop_before_pixels, force=True)
    if not dataset.file_meta.get("TransferSyntaxUID"):
        implicit, little_endian = dataset.original_encoding
        explicit_syntax = uid.ExplicitVRLittleEndian if little_endian else uid.ExplicitVRBigEndian
        dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if implicit else explicit_syntax
    return dataset


def _check_inflated_size(file: IO[bytes]) -> None:
    """pydicom inflates the whole file before it reads one tag."""
    inflater, size = zlib.decompressobj(-zlib.MAX_WBITS), 0
    while not inflater.eof and (chunk := file.read(_DEFLATED_CHUNK)):
        size += len(inflater.decompress(chunk))
        if size > MAX_FILE_BYTES:
            raise ImageError(f"it inflates to more than the limit of {MAX_FILE_BYTES >> 20} MiB")


def _header(dataset: Dataset) -> Header:
    if dataset.get("Rows") is None or dataset.get("Columns") is None:
        kind = dataset.get("SOPClassUID")
        raise ImageError(f"it has no pixel data ({kind.name})" if kind else "it has no pixel data")
    frames = int(dataset.get("NumberOfFrames") or 1)
    if frames > 1:
        raise multi_frame_error(frames)
    if dataset.get("SamplesPerPixel") not in (1, 3):
        raise ImageError(f"its header claims {dataset.get('SamplesPerPixel')} samples per pixel")
    return Header(
        dataset.Rows,
        dataset.Columns,
        colour=dataset.PhotometricInterpretation not in _GREY,
        is_mammogram=dataset.get("Modality") == "MG",
        for_processing=dataset.get("PresentationIntentType") == "FOR PROCESSING"
        or "For Processing" in uid.UID(text(dataset, "SOPClassUID")).name,
        other_modality=dataset.get("Modality") not in ("MG", "OT", "", None),
        special=special_kinds(dataset),
        patient=id_digest(text(dataset, "PatientID")),
        examination=_digests(dataset, *_EXAM_IDS, "StudyID"),
        exam_ids=_digests(dataset, *_EXAM_IDS),
        tags=_tags(dataset),
    )


def _digests(dataset: Dataset, *keywords: str) -> list[str]:
    return [digest for keyword in keywords if (digest := id_digest(text(dataset, keyword)))]


def _tags(dataset: Dataset) -> dict[str, str]:
    tags = {keyword: text(dataset, keyword) for keyword in SUBGROUP_TAGS}
    tags |= {"ImageLaterality": laterality(dataset), "ViewPosition": view_position(dataset)}
    with suppress(ValueError):
        born, seen = (date.fromisoformat(text(dataset, key)) for key in ("PatientBirthDate", "StudyDate"))
        age = seen.year - born.year - ((seen.month, seen.day) < (born.month, born.day))
        # Anonymisers write 1900 or the day of the study for everybody.
        if born.year > 1900 and age > 0:
            tags["PatientAge"] = tags["PatientAge"] or str(age)
    return {keyword: value for keyword, value in tags.items() if value}


def _check_length(dataset: Dataset) -> None:
    if dataset.file_meta.TransferSyntaxUID in uid.UncompressedTransferSyntaxes and "PixelData" in dataset:
        found, needed = len(dataset.PixelData or b""), pydicom.pixels.utils.get_expected_length(dataset)
        if found < needed:
            raise ImageError(f"its pixel data are truncated: {found:,} of {needed:,} bytes")
