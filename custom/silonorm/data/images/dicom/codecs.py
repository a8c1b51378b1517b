"""Stored pixel values from a DICOM file in any common transfer syntax."""

import struct

import numpy as np
from pydicom import Dataset, uid
from pydicom.encaps import generate_frames
from pydicom.pixels import get_decoder, pixel_array

from silonorm.data.images.dicom import jpeg_plugin
from silonorm.data.images.picture import ImageError, multi_frame_error

# One decoder to a syntax, whatever else is installed, so that all sites get the same pixels from lossy files.
# Syntax: (pydicom plugin, package to install).
DECODERS = {
    uid.RLELossless: ("pydicom", "pydicom"),
    uid.JPEGBaseline8Bit: ("pillow", "pillow"),
    **dict.fromkeys(uid.JPEG2000TransferSyntaxes, ("pylibjpeg", "pylibjpeg pylibjpeg-openjpeg")),
    **dict.fromkeys(jpeg_plugin.DECODER_DEPENDENCIES, ("silonorm", "imagecodecs")),
}
for _syntax in jpeg_plugin.DECODER_DEPENDENCIES:
    get_decoder(_syntax).add_plugin("silonorm", (jpeg_plugin.__name__, "decode_frame"))

_END_OF_IMAGE = b"\xff\xd9"
_J2K_START = b"\xff\x4f\xff\x51"
# JPEG's start-of-frame markers, and that of JPEG-LS.
_FRAME_MARKERS = {*range(0xC0, 0xD0), 0xF7} - {0xC4, 0xC8, 0xCC}


def stored_pixels(dataset: Dataset) -> np.ndarray:
    """H × W, or H × W × 3 in RGB."""
    syntax = dataset.file_meta.TransferSyntaxUID
    plugin = "" if syntax in uid.UncompressedTransferSyntaxes else _plugin(syntax)
    if plugin and syntax != uid.RLELossless:
        _check_codestream(dataset)
    pixels = pixel_array(dataset, decoding_plugin=plugin)
    # pydicom returns every frame that it finds, also when the header admits to one.
    if pixels.ndim > (2 if dataset.SamplesPerPixel == 1 else 3):
        raise multi_frame_error(len(pixels))
    return pixels


def _plugin(syntax: uid.UID) -> str:
    try:
        plugin, package = DECODERS[syntax]
        available = get_decoder(syntax).available_plugins
    except (KeyError, NotImplementedError):
        raise ImageError(
            f"its transfer syntax, {syntax.name}, is not supported; export it uncompressed"
        ) from None
    if plugin not in available:
        raise ImageError(f"its transfer syntax, {syntax.name}, needs a decoder: pip install {package}")
    return plugin


def _check_codestream(dataset: Dataset) -> None:
    """Decoders fill a cut-off stream with grey, and allocate whatever size the stream claims."""
    frame, *others = generate_frames(dataset.PixelData, number_of_frames=1)
    if others:
        raise multi_frame_error(1 + len(others))
    if _END_OF_IMAGE not in frame.rstrip(b"\0\xff")[-16:]:
        raise ImageError("its compressed pixel data are truncated")
    expected = (dataset.Rows, dataset.Columns, dataset.SamplesPerPixel)
    found = (
        _j2k_size(frame)
        if dataset.file_meta.TransferSyntaxUID in uid.JPEG2000TransferSyntaxes
        else _jpeg_size(frame)
    )
    if found != expected:
        sizes = [" × ".join(f"{side:,}" for side in size) for size in (found, expected)]
        raise ImageError(f"its compressed pixel data claim {sizes[0]} values, but its header {sizes[1]}")


def _j2k_size(frame: bytes) -> tuple[int, ...]:
    right, bottom, left, top, samples = struct.unpack_from(">4I16xH", frame, frame.index(_J2K_START) + 8)
    return bottom - top, right - left, samples


def _jpeg_size(frame: bytes) -> tuple[int, ...]:
    offset = 2
    while frame[offset + 1] not in _FRAME_MARKERS:
        is_fill = frame[offset + 1] == 0xFF
        offset += 1 if is_fill else 2 + int.from_bytes(frame[offset + 2 : offset + 4])
    return struct.unpack_from(">HHB", frame, offset + 5)
