"""A pydicom decoder plugin for 12-bit JPEG, lossless JPEG and JPEG-LS, through imagecodecs.

pydicom's own choices each have a drawback: pylibjpeg-libjpeg is GPL, and GDCM refuses 12-bit JPEG and can
abort the whole process on a damaged file. The names in this module are the ones that pydicom looks for.
"""

from importlib.util import find_spec

from pydicom import uid as syntaxes
from pydicom.pixels.decoders.base import DecodeRunner

DECODER_DEPENDENCIES = dict.fromkeys(
    [
        syntaxes.JPEGExtended12Bit,
        syntaxes.JPEGLossless,
        syntaxes.JPEGLosslessSV1,
        *syntaxes.JPEGLSTransferSyntaxes,
    ],
    ("imagecodecs",),
)


def is_available(uid: str) -> bool:
    return uid in DECODER_DEPENDENCIES and find_spec("imagecodecs") is not None


def decode_frame(src: bytes, runner: DecodeRunner) -> bytes:
    import imagecodecs

    if runner.transfer_syntax in syntaxes.JPEGLSTransferSyntaxes:
        pixels = imagecodecs.jpegls_decode(src)
    else:
        # The same colour space on both sides leaves the conversion to pydicom, which follows the header.
        space = "RGB" if runner.samples_per_pixel == 3 else None
        pixels = imagecodecs.jpeg8_decode(src, colorspace=space, outcolorspace=space)
    runner.set_option("bits_allocated", 8 * pixels.itemsize)
    runner.set_option("planar_configuration", 0)
    return pixels.tobytes()
