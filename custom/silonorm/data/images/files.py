"""Reads DICOM, PNG, JPEG and TIFF files. A file's content says which it is, never its name."""

import io
import logging
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import IO

from PIL import Image

from silonorm.data.images import raster
from silonorm.data.images.picture import MAX_FILE_BYTES, MAX_PIXELS, Header, ImageError, Picture
from silonorm.data.images.settings import LATEST

SUFFIXES = (".dcm", ".dicom", ".dic", ".ima", ".png", ".jpg", ".jpeg", ".tif", ".tiff")

NIFTI_SUFFIXES = (".nii.gz", ".nii")
_SIGNATURES = (b"\x89PNG", b"\xff\xd8\xff", b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
# A DICOM file without its preamble opens with an element of group 2 or 8.
_BARE_DICOM = (b"\x02\0", b"\x08\0", b"\0\x08")

# Heavy packages load on first use, which may be in several threads at once.
IMPORTING = threading.Lock()


def file_format(file: IO[bytes]) -> str | None:
    """`dicom`, `raster` or None."""
    start = file.read(132)
    file.seek(0)
    if start[128:] == b"DICM" or start.startswith(_BARE_DICOM):
        return "dicom"
    return "raster" if start.startswith(_SIGNATURES) else None


def read_header(source: IO[bytes] | bytes) -> Header:
    """Refuses what is too large or has several frames, without decoding a pixel."""
    file = io.BytesIO(source) if isinstance(source, bytes) else source
    with named_cause():
        return _reader(file).read_header(file)


def read_exam(file: IO[bytes]) -> str:
    """A DICOM file's accession number, or else its Study Instance UID."""
    with named_cause():
        file.seek(0)
        return str(dicom_reader().read_exam(file))


def read_content(file: IO[bytes]) -> bytes:
    """The whole file, if it is within the limit."""
    with named_cause():
        file.seek(0)
        chunks: list[bytes] = []
        while chunk := file.read(1 << 20):
            chunks.append(chunk)
            if len(chunks) > MAX_FILE_BYTES >> 20:
                raise ImageError(f"it is larger than the limit of {MAX_FILE_BYTES >> 20} MiB")
        return b"".join(chunks)


def read_picture(content: bytes, version: int = LATEST) -> Picture:
    file = io.BytesIO(content)
    with named_cause():
        reader = _reader(file)
        return raster.read_picture(file) if reader is raster else reader.read_picture(file, version)


def _reader(file: IO[bytes]) -> ModuleType:
    kind = file_format(file)
    if kind is None:
        raise ImageError("it is not a DICOM, PNG, JPEG or TIFF file" if file.read(1) else "it is empty")
    return dicom_reader() if kind == "dicom" else raster


def dicom_reader() -> ModuleType:
    """pydicom is slow to import, and a site with a full cache never needs it."""
    with IMPORTING:
        from silonorm.data.images import dicom

        # Its remarks quote tag values, which must not reach a log that FLARE may forward.
        logging.getLogger("pydicom").disabled = True
        warnings.filterwarnings("ignore", module="pydicom")
    return dicom


@contextmanager
def named_cause() -> Iterator[None]:
    try:
        yield
    except (ImageError, ImportError):
        raise
    except Image.DecompressionBombError as error:
        raise ImageError(f"its header claims more pixels than the limit of {MAX_PIXELS:,}") from error
    except Image.UnidentifiedImageError as error:
        raise ImageError("it is damaged, or of a kind that Pillow cannot read") from error
    # On damaged input the decoders raise nearly every built-in kind of error.
    except Exception as error:
        detail = " ".join(str(error).split())[:200] or type(error).__name__
        raise ImageError(f"it is damaged ({detail})") from error
