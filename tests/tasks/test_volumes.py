"""Volumes as NIfTI files and DICOM series."""

import json
import tracemalloc
import zipfile

import nibabel
import numpy as np
import onnxruntime
import pytest
import torch
from monai import transforms

import silonorm
from hospital_exports import Export, messages
from scans import ASKEW, add_series, boxed, fill, nifti, own_test_scores, study_of, write_sites
from silonorm.data.case import DataSpec
from silonorm.data.check.inspection import check_site, load_site_data
from silonorm.data.images.settings import ImageSettings
from silonorm.federation.local import run_locally

SHAPE = (20, 9, 12)
IMAGES = {"spacing": 1.5, "size": [8, 8, 16], "window": [0, 255]}


def inspected(export):
    return check_site(export.site_file, DataSpec(ImageSettings(**IMAGES), task="segmentation"))


def upright(values):
    turned = nibabel.as_closest_canonical(nibabel.Nifti1Image(values, ASKEW))
    return nifti(np.asarray(turned.dataobj), turned.affine)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_one_scan_in_three_forms_gives_what_monais_own_loader_gives(tmp_path):
    export, (voxels, _) = Export(tmp_path), boxed(0, SHAPE)
    forms = [
        export.add("askew.nii", nifti(voxels)),
        export.add("upright.nii", upright(voxels)),
        add_series(export, "ct", voxels)[0].parent,
    ]
    steps = [
        transforms.LoadImage(ensure_channel_first=True),
        transforms.Orientation("RAS"),
        transforms.Spacing(1.5),
    ]
    theirs = transforms.Compose(steps)(forms[0]).numpy() / 255
    for path in forms:
        assert silonorm.preprocess(path, **IMAGES) == pytest.approx(theirs, abs=1e-4)


def test_check_names_a_missing_slice_and_each_mask_that_does_not_fit(tmp_path):
    export, (voxels, mask) = fill(Export(tmp_path), "dicom", 10), boxed(0, SHAPE)
    assert not inspected(export).errors
    add_series(export, "scan0", voxels)[4].unlink()
    wrong = [
        nifti(mask[:10]),
        nifti(mask, ASKEW * [-1, 1, 1, 1]),
        nifti(3 * mask),
        nifti(np.stack([mask] * 2, -1)),
        b"text",
    ]
    for number, content in enumerate(wrong, 1):
        export.add(f"masks/mask{number}.nii", content)
    export.add("scan6/copy", add_series(export, "scan6", voxels)[0].read_bytes())
    found = inspected(export)
    for cause in (
        "comes a step of 3 mm, where 1.5 mm is usual",
        "mask1.nii: it has another size",
        "mask2.nii: its header gives it another orientation",
        "mask3.nii has 3",
        "mask4.nii: it has the shape 20 × 9 × 12 × 2",
        "mask5.nii: ",
        "two of its slices lie at one position",
    ):
        assert cause in messages(found)
    assert [case.name for case in found.cases] == ["scan7", "scan8", "scan9"]


def test_a_mask_stored_in_another_order_of_axes_is_turned_by_its_header(tmp_path):
    export = fill(Export(tmp_path), "nifti", 10)
    before = inspected(export).targets.take(np.array([1]))
    export.add("masks/mask1.nii", upright(boxed([0, 1], SHAPE)[1]))
    found = inspected(export)
    assert "1 mask stored in another orientation" in messages(found)
    assert before.any() and found.targets.take(np.array([1])).equal(before)


def test_a_patch_holds_its_own_mask_and_takes_its_own_memory(tmp_path):
    export, images = (
        fill(Export(tmp_path), "nifti", 4, shape=(60, 45, 60)),
        ImageSettings(size=[8] * 3, window=[0, 255]),
    )
    split = load_site_data(export.site_file, DataSpec(images, task="segmentation")).train
    tracemalloc.start()
    patches, masks = split.batch(np.arange(64) % 4, ("test",))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * patches.nbytes + 200_000 < split.batch(np.array([0]))[0].nbytes / 2
    assert masks.flatten(1).any(dim=1).sum() > 20
    assert ((patches > 0.49) == masks).float().mean() > 0.97


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    return write_sites(tmp_path_factory.mktemp("sites"), ("nifti", "dicom", "nifti"), 10)


def test_masks_are_written_in_the_geometry_of_the_stored_volume(sites, tmp_path):
    study = study_of(
        "segmentation", images=IMAGES, model="scans:Bright", method="fedavg", local={"lr": 1e-6, "steps": 1}
    )
    assert run_locally(study, tmp_path / "run", site_configs=sites)["metrics"]["dice"]["value"] > 0.8
    scans = [sites / "a/images/scan5.nii", sites / "b/images/scan5"]
    for site, each in zip(
        "ab", silonorm.predict(tmp_path / "run", scans, out=tmp_path / "masks"), strict=True
    ):
        written, truth = (
            nibabel.load(each.mask),
            nibabel.load(sites / site / "images/masks/mask5.nii").get_fdata(),
        )
        # A series is stacked along its slices' normal, which here is backwards.
        in_order = written.slicer[..., :: 1 if site == "a" else -1]
        assert in_order.affine == pytest.approx(ASKEW)
        assert 2 * (in_order.get_fdata() * truth).sum() / (each.sizes["box"] + truth.sum()) > 0.85
    assert "1.5 × 1.5 × 1.5 mm" in silonorm.report(tmp_path / "run").read_text()


def test_a_unet_learns_from_patches_and_its_export_takes_one(sites, tmp_path):
    keys = {
        "model": {"arguments": {"width": 4}, "norm": "batch"},
        "local": {"steps": 8, "batch_size": 2, "lr": 0.3, "warmup_rounds": 0},
    }
    run_locally(study_of("segmentation", "bn_scaffold", images=IMAGES, **keys), tmp_path, site_configs=sites)
    first, last = (json.loads(line)["loss"] for line in (tmp_path / "rounds.jsonl").read_text().splitlines())
    assert last < 0.9 * first
    session = onnxruntime.InferenceSession(silonorm.export(tmp_path, tmp_path / "model.onnx", format="onnx"))
    patch = silonorm.preprocess(sites / "a/images/scan5.nii", tmp_path)[None, :, :8, :8, :16]
    patch = np.pad(patch, [(0, 0)] * 4 + [(0, 16 - patch.shape[-1])])
    theirs = silonorm.load_model(tmp_path).probabilities(torch.from_numpy(patch))
    assert session.run(None, {"images": patch})[0] == pytest.approx(theirs.numpy(), abs=1e-4)


@pytest.mark.parametrize("task", ["classification", "multilabel"])
def test_predict_gives_a_volume_the_score_that_its_site_gave(task, sites, tmp_path):
    local = {"steps": 2, "batch_size": 2, "augment": "medical"}
    run_locally(study_of(task, "bn_scaffold", images=IMAGES, local=local), tmp_path, site_configs=sites)
    rows = own_test_scores(tmp_path, "b")
    predicted = silonorm.predict(tmp_path, [sites / "b/images" / row["image"] for row in rows])
    assert len({row["p_box"] for row in rows}) == 4
    assert [each.probabilities["box"] for each in predicted] == pytest.approx(
        [float(row["p_box"]) for row in rows], abs=1e-6
    )


def test_the_real_hippocampus_masks_keep_their_voxels(shared_data, tmp_path):
    folder = shared_data / "hippocampus"
    sheet = (folder / "labels.csv").read_text().splitlines()[:7]
    (tmp_path / "labels.csv").write_text("\n".join(sheet))
    export = Export(tmp_path)
    export.configure(images=str(folder / "images.zip"))
    found = check_site(
        export.site_file, DataSpec(ImageSettings(), ("none", "front", "back"), task="segmentation")
    )
    assert found.counts() == {"none": 0, "front": 6, "back": 6}
    name = found.cases[0].name.replace("images/", "masks/")
    theirs = nibabel.load(zipfile.ZipFile(folder / "images.zip").extract(name, tmp_path))
    assert np.array_equal(
        found.targets.take(np.array([0]))[0, 0], nibabel.as_closest_canonical(theirs).dataobj
    )
