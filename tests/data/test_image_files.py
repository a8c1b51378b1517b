import csv
import io
import struct
import tracemalloc
import zlib

import gdcm
import imagecodecs
import numpy as np
import pydicom
import pytest
import torch
from PIL import Image
from pydicom import uid
from pydicom.encaps import encapsulate, get_frame
from pydicom.pixels import apply_modality_lut, apply_voi_lut, get_decoder, pixel_array

from hospital_exports import breast, dataset, dicom, encoded, load_image, noise, raster
from silonorm.core.errors import DataError
from silonorm.data.images.dicom import codecs as dicom_codecs
from silonorm.data.images.dicom import reader as dicom_reader
from silonorm.data.images.files import read_header, read_picture
from silonorm.data.images.picture import ConstantImageError, ImageError
from silonorm.data.images.settings import ImageSettings

PLAIN = ImageSettings(kind="plain")
REFUSED = {
    "MR_truncated.dcm": "truncated",
    "reportsi.dcm": r"no pixel data \(Basic Text SR",
    "emri_small.dcm": r"multi-frame \(10 frames",
    "emri_small_jpeg_2k_lossless.dcm": r"multi-frame \(10 frames",
}


def shades(content):
    return read_picture(content).pixels[0]


def row(*values, dtype=np.uint16):
    return np.array([values], dtype)


def table(descriptor, values):
    item = pydicom.Dataset()
    item.add_new("LUTDescriptor", "US", descriptor)
    item.add_new("LUTData", "OW", np.array(values, "<u2").tobytes())
    return [item]


def recompressed(content, syntax, folder):
    """By GDCM, which shares no code with our decoders for lossless JPEG."""
    (folder / "raw.dcm").write_bytes(content)
    reader, change, writer = gdcm.ImageReader(), gdcm.ImageChangeTransferSyntax(), gdcm.ImageWriter()
    reader.SetFileName(str(folder / "raw.dcm"))
    assert reader.Read()
    change.SetTransferSyntax(gdcm.TransferSyntax(gdcm.TransferSyntax.GetTSType(str(syntax))))
    change.SetInput(reader.GetImage())
    assert change.Change()
    writer.SetFileName(str(folder / "packed.dcm"))
    writer.SetFile(reader.GetFile())
    writer.SetImage(change.GetOutput())
    assert writer.Write()
    return pydicom.dcmread(folder / "packed.dcm")


def with_frames(source, syntax, *frames):
    source.file_meta.TransferSyntaxUID = syntax
    source.PixelData = encapsulate(list(frames))
    source["PixelData"].VR = "OB"
    return encoded(source)


@pytest.mark.filterwarnings("ignore:.*padding")
def test_real_files_agree_with_pydicom_or_are_refused_with_their_cause(shared_data):
    with (shared_data / "dicom" / "index.csv").open() as file:
        index = list(csv.DictReader(file))
    assert len(index) == 20
    for facts in index:
        path = shared_data / "dicom" / facts["file"]
        if path.name in REFUSED:
            with pytest.raises(DataError, match=f"{path.name} cannot be used.*{REFUSED[path.name]}"):
                load_image(path, PLAIN)
            continue
        source = pydicom.dcmread(path)
        ours = read_picture(path.read_bytes()).pixels
        # GDCM, where it can, so that our own plugin is not its own reference.
        by_gdcm = path.name in ("JPEG-LL.dcm", "MR_small_jpeg_ls_lossless.dcm")
        stored = pixel_array(source, decoding_plugin="gdcm" if by_gdcm else "")
        assert [stored.min(), stored.max()] == pytest.approx(
            [int(facts["pixel_min"]), int(facts["pixel_max"])], abs=1
        )
        if stored.ndim == 3:
            np.testing.assert_allclose(ours.transpose(1, 2, 0) * 255, stored, atol=1e-3)
            continue
        expected = apply_voi_lut(apply_modality_lut(stored, source), source).astype(float)
        expected *= -1 if source.PhotometricInterpretation == "MONOCHROME1" else 1
        # pydicom's output range depends on the file, so compare on a common one.
        np.testing.assert_allclose(
            (ours[0] - ours.min()) / np.ptp(ours), (expected - expected.min()) / np.ptp(expected), atol=1e-5
        )


def test_the_lossless_encodings_of_one_image_give_one_tensor(shared_data):
    first, *others = (load_image(path, PLAIN) for path in (shared_data / "dicom").glob("MR_small*.dcm"))
    assert len(others) == 6
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize(
    "shape", [{}, {"PresentationLUTShape": "INVERSE"}, {"PresentationLUTShape": "IDENTITY"}]
)
def test_monochrome1_is_inverted_once(shape):
    positive = shades(dicom(breast(), WindowCenter=1024, WindowWidth=2048))
    negative = dicom(4095 - breast(), photometric="MONOCHROME1", WindowCenter=3072, WindowWidth=2048, **shape)
    np.testing.assert_allclose(shades(negative), positive, atol=1e-6)
    assert positive[0, -1] == 0
    assert positive[150, 0] == pytest.approx(2000 / 2047)


@pytest.mark.parametrize("photometric", ["MONOCHROME1", "MONOCHROME2"])
def test_inversion_follows_the_window(photometric):
    tags = {"PresentationLUTShape": "INVERSE", "WindowCenter": 150.5, "WindowWidth": 101}
    result = shades(dicom(row(0, 100, 125, 200, 4095), photometric=photometric, **tags))
    np.testing.assert_allclose(result, [[1, 1, 0.75, 0, 0]], atol=1e-6)


def test_a_voi_table_comes_before_windows_and_the_first_window_before_others():
    pixels = row(0, 100, 101, 102, 103, 300)
    windows = {"WindowCenter": [100, 20, 30], "WindowWidth": [400, 5, 5], "VOILUTFunction": "SIGMOID"}
    both = dicom(pixels, VOILUTSequence=table([4, 100, 12], [0, 819, 2457, 4095]), **windows)
    np.testing.assert_allclose(shades(both), [[0, 0, 0.2, 0.6, 1, 1]], atol=1e-6)
    # 1 / (1 + exp(-4 (x - 100) / 400))
    expected = 1 / (1 + np.exp([1, 0, -0.01, -0.02, -0.03, -2]))
    np.testing.assert_allclose(shades(dicom(pixels, **windows))[0], expected, atol=1e-6)


def test_a_long_voi_table_of_eight_bits_does_not_wrap():
    content = dicom(row(0, 256, 4095), VOILUTSequence=table([4096, 0, 8], np.arange(4096) // 16))
    np.testing.assert_allclose(shades(content), [[0, 16 / 255, 1]], atol=1e-6)


def test_the_modality_transform_comes_before_the_window():
    window = {"WindowCenter": 0, "WindowWidth": 400, "VOILUTFunction": "LINEAR_EXACT"}
    signed = dicom(row(-100, 0, 50, 100, dtype=np.int16), RescaleSlope=2, RescaleIntercept=-100, **window)
    np.testing.assert_allclose(shades(signed), [[0, 0.25, 0.5, 0.75]], atol=1e-6)
    looked_up = dicom(row(0, 1, 2), ModalityLUTSequence=table([3, 0, 16], [100, 0, 200]), **window)
    np.testing.assert_allclose(shades(looked_up), [[0.75, 0.5, 1]], atol=1e-6)


def test_emptied_tags_count_as_absent():
    empty = dict.fromkeys(
        ["WindowCenter", "WindowWidth", "RescaleSlope", "RescaleIntercept", "PresentationLUTShape"]
    )
    np.testing.assert_array_equal(shades(dicom(breast(), **empty)), shades(dicom(breast())))


@pytest.mark.parametrize("photometric", ["MONOCHROME1", "MONOCHROME2"])
def test_padding_is_black_and_leaves_the_tissue_alone(photometric):
    padded = dataset(np.pad(breast(), 10, constant_values=4095), photometric=photometric)
    padded.add_new("PixelPaddingValue", "US", 4095)
    expected = np.pad(shades(dicom(breast(), photometric=photometric)), 10)
    np.testing.assert_array_equal(shades(encoded(padded)), expected)


def test_a_padding_range_may_be_negative_and_stored_unsigned():
    padded = dataset(row(-2000, -1995, 100, 150, 200, dtype=np.int16), bits=16)
    padded.add_new("PixelPaddingValue", "US", 65536 - 2000)
    padded.add_new("PixelPaddingRangeLimit", "SS", -1990)
    np.testing.assert_allclose(shades(encoded(padded)), [[0, 0, 0, 0.5, 1]])


def test_one_ramp_gives_one_tensor_at_any_depth():
    ramp = np.arange(4096, dtype=np.uint16).reshape(64, 64)
    twelve_bits = load_image(dicom(ramp), PLAIN)
    assert len(twelve_bits.unique()) == 4096
    np.testing.assert_allclose(twelve_bits[0], ramp / 4095, atol=1e-5)
    white_is_zero = raster(4095 - ramp, "TIFF").replace(
        struct.pack("<HHIH", 262, 3, 1, 1), struct.pack("<HHIH", 262, 3, 1, 0)
    )
    for other in (
        dicom(ramp * 16, bits=16),
        dicom(ramp, bits=16),
        raster(ramp),
        raster(ramp * 16, "TIFF"),
        white_is_zero,
    ):
        torch.testing.assert_close(load_image(other, PLAIN), twelve_bits, atol=2e-5, rtol=0)


def test_eight_bits_are_not_stretched():
    pixels = noise(0) // 2
    for content in (raster(pixels), raster(pixels, "TIFF"), dicom(pixels, bits=8)):
        np.testing.assert_array_equal(load_image(content, PLAIN)[0], pixels / np.float32(255))


def test_colour_and_grey_become_the_channels_asked_for():
    colour = np.stack([noise(0), noise(1), noise(2)], -1)
    np.testing.assert_allclose(load_image(raster(colour), PLAIN).permute(1, 2, 0) * 255, colour, atol=1e-3)
    grey = load_image(raster(colour), ImageSettings(channels=1))
    np.testing.assert_allclose(grey[0] * 255, Image.fromarray(colour).convert("L"), atol=0.51)
    assert load_image(raster(noise(0), "JPEG"), ImageSettings(size=(4, 6), channels=3)).shape == (3, 4, 6)


def test_dicom_without_its_preamble_is_read():
    source, file = dataset(breast()), io.BytesIO()
    del source.file_meta
    source.save_as(file, implicit_vr=True)
    assert b"DICM" not in file.getvalue()
    np.testing.assert_array_equal(shades(file.getvalue()), shades(dicom(breast())))


@pytest.mark.parametrize("signed", [False, True])
@pytest.mark.parametrize(
    "syntax", [uid.JPEG2000Lossless, uid.JPEGLosslessSV1, uid.JPEGLSLossless, uid.RLELossless]
)
def test_lossless_copies_give_equal_pixels(tmp_path, syntax, signed):
    raw = dicom(breast().astype(np.int16) - 1000, bits=16) if signed else dicom(breast())
    packed = recompressed(raw, syntax, tmp_path)
    assert packed.file_meta.TransferSyntaxUID == syntax
    ours, expected = read_picture(encoded(packed)), read_picture(raw)
    np.testing.assert_array_equal(ours.pixels, expected.pixels)
    assert ours.stored_digest == expected.stored_digest


def test_a_missing_decoder_is_named_with_its_package(tmp_path, monkeypatch):
    content = encoded(recompressed(dicom(breast()), uid.JPEG2000Lossless, tmp_path))
    monkeypatch.setattr(get_decoder(uid.JPEG2000Lossless), "_available", {})
    with pytest.raises(ImageError, match=r"JPEG 2000 .*pip install pylibjpeg pylibjpeg-openjpeg"):
        read_picture(content)
    with pytest.raises(ImageError, match=r"MPEG2.* is not supported"):
        read_picture(with_frames(dataset(breast()), uid.MPEG2MPML, b"xx"))


@pytest.mark.parametrize(
    "syntax", [uid.JPEG2000Lossless, uid.JPEGLosslessSV1, uid.JPEGLSLossless, uid.RLELossless]
)
def test_cut_off_compressed_data_are_refused_not_filled_in(tmp_path, syntax):
    packed = recompressed(dicom(breast()), syntax, tmp_path)
    whole, frame = encoded(packed), get_frame(packed.PixelData, 0, number_of_frames=1)
    for content in (whole[: len(whole) // 2], with_frames(packed, syntax, frame[: len(frame) // 2])):
        with pytest.raises(ImageError, match=r"truncated|damaged"):
            read_picture(content)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"not an image", "not a DICOM, PNG, JPEG or TIFF"),
        (dicom(breast())[:-1000], "truncated"),
        (raster(breast())[:5000], "damaged"),
        (raster(noise(0, 64), "JPEG")[:1500], "damaged"),
        (raster(np.array([[0, np.nan]], np.float32), "TIFF"), "not finite"),
        (dicom(breast(), WindowCenter=100, WindowWidth=0), "Window Width"),
    ],
    ids=range(7),
)
def test_a_bad_file_is_refused_with_its_cause(content, cause):
    with pytest.raises(ImageError, match=cause):
        read_picture(content)


def test_constant_images_are_refused():
    flat = np.full((8, 8), 7, np.uint16)
    window = {"WindowCenter": 4000, "WindowWidth": 10}
    for content in (dicom(flat), raster(flat), raster(flat.astype(np.uint8)), dicom(breast(), **window)):
        with pytest.raises(ConstantImageError):
            read_picture(content)


def test_several_frames_are_never_cut_to_one():
    stack = dataset(np.stack([breast(), breast(seed=1)]))
    pages = raster(noise(0), "TIFF", save_all=True, append_images=[Image.fromarray(noise(1))])
    for content in (encoded(stack), pages):
        with pytest.raises(ImageError, match=r"multi-frame \(2 frames"):
            read_header(content)
    del stack.NumberOfFrames
    frame = imagecodecs.jpegls_encode(breast())
    for undeclared in (encoded(stack), with_frames(stack, uid.JPEGLSLossless, frame, frame)):
        with pytest.raises(ImageError, match="multi-frame"):
            read_picture(undeclared)


def test_an_absurd_size_is_refused_before_any_decoding(monkeypatch):
    png = bytearray(raster(noise(0)))
    png[16:24] = struct.pack(">II", 60_000, 60_000)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    frame = bytearray(imagecodecs.jpegls_encode(breast()))
    start = frame.index(b"\xff\xf7") + 5
    frame[start : start + 4] = struct.pack(">HH", 60_000, 60_000)
    files = [
        bytes(png),
        dicom(breast(), Rows=65_535, Columns=65_535),
        with_frames(dataset(breast()), uid.JPEGLSLossless, bytes(frame)),
    ]
    monkeypatch.setattr(dicom_codecs, "pixel_array", lambda *_, **__: pytest.fail("decoded"))
    tracemalloc.start()
    try:
        for content in files:
            with pytest.raises(ImageError, match="claim"):
                read_picture(content)
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()


def test_a_deflated_file_may_not_inflate_past_the_limit(monkeypatch):
    source = dataset(breast())
    source.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
    assert read_header(encoded(source)).height == 300
    monkeypatch.setattr(dicom_reader, "MAX_FILE_BYTES", 100_000)
    with pytest.raises(ImageError, match="inflates"):
        read_header(encoded(source))


def test_damaged_bytes_give_an_image_or_a_named_cause(tmp_path):
    small = dicom(breast(40, 32), WindowCenter=1000, WindowWidth=2000)
    packed = [
        encoded(recompressed(small, syntax, tmp_path))
        for syntax in (uid.JPEGLosslessSV1, uid.JPEG2000Lossless)
    ]
    random, refused = np.random.default_rng(0), 0
    for whole in [small, *packed, raster(breast(40, 32))] * 40:
        content = np.frombuffer(whole, np.uint8).copy()
        content[random.integers(0, 900, 3)] = random.integers(0, 256, 3)
        try:
            pixels = read_picture(content.tobytes()).pixels
            assert pixels.min() >= 0 and pixels.max() <= 1
        except ImageError:
            refused += 1
    assert 0 < refused < 160
