"""Volumes as scanners and converters really write them."""

import gzip
import io
import json

import nibabel
import numpy as np
import psutil
import pydicom
import pytest
from monai import transforms
from pydicom import uid

import silonorm
from hospital_exports import Export, dicom, encoded, messages
from scans import ASKEW, add_series, boxed, fill, nifti, series
from silonorm.core.errors import ConfigError, DataError
from silonorm.core.files import write_tensors
from silonorm.data.case import DataSpec
from silonorm.data.check.inspection import check_site
from silonorm.data.images.reader import VOLUMES, load
from silonorm.data.images.settings import ImageSettings
from silonorm.data.images.store import ImageStore
from silonorm.results.model import WEIGHTS_FILE, read_model

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

SHAPE = (20, 9, 12)
VOXELS, MASK = boxed(0, SHAPE)
# Its DICOM series is stored upright.
UPRIGHT = np.eye(4)
STALE, MIRRORED = np.diag([-1.0, -1, 1, 1]), ASKEW * [-1, 1, 1, 1]


@pytest.fixture
def export(tmp_path):
    return Export(tmp_path)


def seen(path, **keys):
    return silonorm.preprocess(path, kind="volume", **keys)[0]


def inspected(export, pairs, **keys):
    export.write_sheet(
        [[*pair, n, "train"] for n, pair in enumerate(pairs)], ["image", "mask", "patient_id", "split"]
    )
    export.configure(columns={"split": "split"}, shares={"validation": 0})
    return check_site(export.site_file, DataSpec(ImageSettings(kind="volume", **keys), task="segmentation"))


def with_forms(values, qform, sform, codes=(1, 1), kind=nibabel.Nifti1Image):
    image = kind(values, None)
    image.header.set_qform(qform, codes[0])
    image.header.set_sform(sform, codes[1])
    return image.to_bytes()


def body(seed=0):
    """Air, and a box of water with the noise of soft tissue."""
    return np.where(MASK, np.random.default_rng(seed).integers(-100, 100, SHAPE), -1000).astype(np.int16)


def test_a_stale_sform_gives_way_as_in_monai_and_a_mask_by_either_form_fits(export):
    path = export.add("a.nii", with_forms(VOXELS, ASKEW, STALE))
    steps = [
        transforms.LoadImage(ensure_channel_first=True),
        transforms.Orientation("RAS"),
        transforms.Spacing(1),
    ]
    assert seen(path, window=[0, 255]) == pytest.approx(
        transforms.Compose(steps)(path).numpy()[0] / 255, abs=1e-4
    )
    export.add("b.nii", nifti(VOXELS + 1))
    export.add("right.nii", nifti(MASK))
    export.add("stale.nii", nifti(MASK, STALE))
    found = inspected(export, [("a.nii", "stale.nii"), ("b.nii", "right.nii")])
    assert "1 NIfTI file with an sform that contradicts the voxel sizes in pixdim: a.nii" in messages(found)
    first, second = found.targets.take(np.arange(2))
    assert first.any() and first.equal(second)


@pytest.mark.parametrize(
    ("forms", "said"),
    [
        ((ASKEW, ASKEW, (0, 0)), "with no orientation"),
        ((MIRRORED, ASKEW), "with a qform and an sform of different orientations"),
        ((ASKEW, ASKEW + np.eye(4, k=3)), None),
        ((UPRIGHT, ASKEW, (0, 1)), None),
    ],
)
def test_check_names_a_header_of_doubtful_orientation(export, forms, said):
    export.add("a.nii", with_forms(VOXELS, *forms))
    export.add("m.nii", with_forms(MASK, *forms))
    found = inspected(export, [("a.nii", "m.nii")])
    assert found.images.image(0).shape[1:] in [(20, 18, 17), (20, 17, 18)]
    assert f"{said}: a.nii" in messages(found) if said else "NIfTI" not in messages(found)


@pytest.mark.parametrize("kind", [nibabel.Nifti1Image, nibabel.Nifti2Image])
def test_a_predicted_mask_has_both_forms_of_its_volume(export, tmp_path, kind):
    path = export.add("a.nii", with_forms(VOXELS, ASKEW, ASKEW + 12 * np.eye(4, k=3), (1, 4), kind))
    loaded = load(VOLUMES, [ImageStore(path.parent).file(path.name)], ImageSettings(window=[0, 255]))
    probabilities = np.concatenate([0.4 - loaded.pixels, loaded.pixels - 0.4])
    loaded.prepared.placement.write_mask(probabilities, tmp_path / "m.nii.gz")
    source, written = nibabel.load(path), nibabel.load(tmp_path / "m.nii.gz")
    for form in ("get_qform", "get_sform"):
        np.testing.assert_equal(getattr(written, form)(coded=True), getattr(source, form)(coded=True))
    assert (written.get_fdata() == MASK).mean() > 0.99


@pytest.mark.parametrize("steps", [(4, 5), (2, 5), (5, 2)])
def test_slices_and_their_mask_lie_at_their_own_heights(export, steps):
    heights = np.cumsum([0, *np.repeat(steps, 6)])
    ramp = np.broadcast_to(10 * heights, (4, 4, 13))
    folder = add_series(export, "s", ramp, UPRIGHT, places=heights)[0].parent
    assert seen(folder, window=[0, 1000])[0, 0] * 100 == pytest.approx(np.arange(heights[-1] + 1), abs=0.01)
    plate = np.zeros(ramp.shape, np.uint8)
    plate[..., 7:10] = 1
    export.add("m.nii", nifti(plate, np.diag([1, 1, heights[-1] / 12, 1])))
    marked = inspected(export, [("s", "m.nii")]).targets.take(np.array([0]))[0, 0, 0, 0].nonzero()
    assert marked.float().mean().item() == pytest.approx(heights[8], abs=1.5)


def test_a_series_is_inverted_and_padded_as_one_of_its_slices_is(export):
    values = np.repeat(VOXELS[..., :1].astype(int), 3, axis=2)
    values[:2], values[-1, -1] = 3000, 255
    tags = {"photometric": "MONOCHROME1", "PixelPaddingValue": 3000 + 1024}
    files = add_series(export, "s", values, UPRIGHT, **tags)
    flat = silonorm.preprocess(files[0], kind="plain")[0].T
    assert not flat[:2].any() and flat[-1, -1] == 0 and flat.max() == 1
    assert seen(files[0].parent, window=[values.min(), 255])[..., 1] == pytest.approx(flat, abs=1e-4)
    # The padding is outside the percentiles too.
    assert seen(files[0].parent)[..., 1] == pytest.approx(flat, abs=0.3)
    assert seen(files[0].parent, version=1)[:2].min() == 1


def test_what_lies_beside_the_slices_and_their_rounding_change_nothing(export):
    files = add_series(export, "s", VOXELS)
    for number, path in enumerate(files):
        file = pydicom.dcmread(path)
        file.PixelSpacing = [2, f"{1.0005 + (-1) ** number * 1e-7:.8f}"]
        file.ImageOrientationPatient[1] = f"{0.005 + (-1) ** number * 1e-7:.8f}"
        file.save_as(path)
    jittered = seen(files[0].parent)
    assert jittered.shape == (20, 17, 17)
    contours = pydicom.dcmread(files[0], specific_tags=["SOPInstanceUID"])
    contours.SOPClassUID, contours.SeriesInstanceUID = uid.RTStructureSetStorage, uid.generate_uid()
    export.add("s/A", encoded(contours))
    export.add("s/B", next(series(VOXELS[:5], UPRIGHT, ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])))
    export.add("s/C", next(series(VOXELS[:5], UPRIGHT, Modality="RTDOSE")))
    export.add("s/D", dicom(VOXELS[0], bits=8, modality="CT", SeriesInstanceUID=uid.generate_uid()))
    export.add("m.nii", nifti(MASK))
    assert np.array_equal(inspected(export, [("s", "m.nii")]).images.image(0)[0], jittered)
    del file.ImagePositionPatient
    file.save_as(files[-1])
    with pytest.raises(DataError, match="a slice lacks its position"):
        seen(files[0].parent)


@pytest.mark.parametrize(("offset", "fits"), [(0.05, True), (2.5, False)])
def test_a_mask_may_be_off_by_a_small_share_of_a_thick_slice(export, offset, fits):
    thick = np.diag([0.4, 0.4, 5, 1])
    export.add("a.nii", nifti(VOXELS, thick))
    thick[2, 3] = offset
    export.add("m.nii", nifti(MASK, thick))
    assert bool(inspected(export, [("a.nii", "m.nii")]).cases) == fits


def test_nan_is_background_in_a_mask_and_black_in_a_volume(export):
    export.add("a.nii", nifti(np.where(MASK, VOXELS, np.nan).astype("f4"), UPRIGHT))
    export.add("m.nii", nifti(np.where(MASK, 1, np.nan).astype("f4"), UPRIGHT))
    found = inspected(export, [("a.nii", "m.nii")], window=[0, 255])
    assert np.array_equal(found.targets.take(np.array([0]))[0, 0], MASK)
    assert found.images.image(0)[0] == pytest.approx(MASK * VOXELS / 255, abs=1e-4)


def test_ct_gets_one_window_in_every_form(export):
    units = body()
    units[0, :, :] = 3000
    shades = (units.clip(-1000, 1000) + 1000) / 2000
    files = add_series(export, "s", units, UPRIGHT)
    for path in (files[0].parent, export.add("a.nii", nifti(units, UPRIGHT))):
        assert seen(path) == pytest.approx(shades, abs=1e-4)
        assert np.array_equal(seen(path, version=1), seen(path, window="percentiles"))
    one = next(series(units[..., 4:], UPRIGHT))
    assert pytest.approx(shades[..., 4], abs=1e-4) == silonorm.preprocess(one, kind="plain")[0].T
    assert (
        pytest.approx((units[..., 4] + 1000) / 4000, abs=1e-4)
        == silonorm.preprocess(one, kind="plain", version=1)[0].T
    )

    export.add("b.nii", nifti(body(1), UPRIGHT))
    export.add("crop.nii", nifti(VOXELS, UPRIGHT))
    export.add("m.nii", nifti(MASK, UPRIGHT))
    found = inspected(export, [(name, "m.nii") for name in ("a.nii", "b.nii", "crop.nii")])
    assert found.images.image(2)[0] == pytest.approx((VOXELS + 1000.0) / 2000, abs=1e-4)
    phase = np.random.default_rng(0).integers(-4096, 4096, (40, 40, 40)).astype(np.int16)
    path = export.add("phase.nii", nifti(phase, UPRIGHT))
    assert np.array_equal(seen(path), seen(path, window="percentiles"))


def test_a_model_that_states_no_version_keeps_its_pixels(export):
    stored = {"method": "fedavg", "round": 1, "model": {}, "classes": ["a", "b"], "image_shape": [1, 20, 9]}
    write_tensors(export.folder / WEIGHTS_FILE, {}, stored | {"format": 1, "images": {"kind": "plain"}})
    description = read_model(export.folder)[1]
    assert description.file_settings().version == 1
    assert json.loads(description.model_dump_json())["images"]["version"] == 1
    export.add("a.nii", with_forms(VOXELS, ASKEW, STALE))
    export.add("m.nii", with_forms(MASK, ASKEW, STALE))
    # One cache serves both.
    shapes = [inspected(export, [("a.nii", "m.nii")], version=n).images.image(0).shape[1:] for n in (1, 2)]
    assert shapes == [SHAPE, (20, 18, 17)]


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (nifti(VOXELS + 300.0), "a.nii: its values, 300 to 489, lie outside images.window, -160 to 240"),
        (nifti(VOXELS / 255), "1 image that came out in few levels of grey: a.nii"),
        (nifti(VOXELS, np.diag([1e-3, 1e-3, 1e-3, 1])), "would have 1 × 1 × 1 of them; check the units"),
        (nifti(VOXELS, np.diag([50, 50, 50, 1])), "a.nii: its voxels measure 50 × 50 × 50 mm"),
    ],
    ids=["outside the window", "windowed before", "metres", "microns"],
)
def test_the_finished_volume_is_checked(export, content, said):
    export.add("a.nii", content)
    export.add("m.nii", nifti(MASK))
    assert said in messages(inspected(export, [("a.nii", "m.nii")], window=[-160, 240]))


def test_what_is_too_large_is_refused_by_its_header(export, monkeypatch):
    header, file = nibabel.Nifti1Image(MASK, UPRIGHT).header, io.BytesIO()
    header.set_data_shape((700, 700, 700))
    header.write_to(file)
    export.add("huge.nii.gz", gzip.compress(file.getvalue()))
    export.add("a.nii", nifti(VOXELS))
    memory = psutil.virtual_memory()._replace(total=2 << 30)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    said = messages(inspected(export, [("huge.nii.gz", "a.nii"), ("a.nii", "huge.nii.gz")]))
    assert "huge.nii.gz: at images.spacing it would have 700 × 700 × 700 voxels, which takes about" in said
    assert "huge.nii.gz: it has another size than its image, 700 × 700 × 700 against 20 × 9 × 12" in said
    with pytest.raises(ConfigError, match="a patch of 512 × 512 × 512 voxels"):
        seen("a.nii", size=512)


def test_a_damaged_entry_of_the_cache_is_made_again(export):
    def read(found):
        return found.images.take(np.arange(4)).tolist(), found.targets.take(np.arange(4)).tolist()

    def damage(change):
        for path in (export.folder / "cache").glob("*/arrays/*/*"):
            path.write_bytes(change(path.read_bytes()))

    def inspect():
        return check_site(export.site_file, DataSpec(ImageSettings(window=[0, 255]), task="segmentation"))

    fill(export, "nifti", 4)
    whole = read(earlier := inspect())
    for later in (inspect, lambda: earlier):
        damage(lambda content: content[:-2000] + bytes(2000 * [1]))
        assert read(later()) == whole
    damage(lambda content: content.replace(b"[0.0, 1.0]", b"[1.0, 0.0]"))
    assert read(inspect()) == whole
