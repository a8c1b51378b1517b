"""Masks as drawing programs save them, several masks of one image, and ignored pixels."""

import io

import numpy as np
import pytest
import torch
from monai.losses import DiceCELoss, DiceLoss
from PIL import Image, ImageFilter

from hospital_exports import Export, breast, dicom, messages, raster
from scans import boxed, nifti
from silonorm.data.case import DataSpec
from silonorm.data.check.inspection import check_site, load_site_data
from silonorm.data.images.settings import ImageSettings
from silonorm.data.masks import IGNORED
from silonorm.tasks.metrics import EvaluationSettings
from silonorm.tasks.segmentation import Segmentation
from silonorm.training.augment import augment_with_masks

SHAPE = (24, 36)
FIRST = boxed(0, SHAPE)[1]
SECOND = np.zeros_like(FIRST)
SECOND[18:22, 26:34] = 1
BOTH = FIRST + 2 * SECOND
THREE = ("background", "cyst", "tumour")
BLACK, RED, GREEN, WHITE = (0, 0, 0), (255, 0, 0), (0, 255, 0), (255, 255, 255)
TASK = Segmentation(EvaluationSettings())


@pytest.fixture
def export(tmp_path):
    return Export(tmp_path)


def inspected(export, rows, names=None, images=None, further=(), columns=None, **site):
    """Each row is an image, which is made here if it is missing, and its cells of masks."""
    for number, (name, *_) in enumerate(rows):
        if not (export.folder / "images" / name).exists():
            export.add(name, raster(boxed(number, SHAPE)[0]))
    export.write_sheet(
        [[row[0], "train", *row] for row in rows], ["patient_id", "split", "image", "mask", *further]
    )
    export.configure(columns={"split": "split"} | (columns or {}), shares={"validation": 0}, **site)
    return check_site(export.site_file, DataSpec(ImageSettings(**images or {}), names, task="segmentation"))


def with_masks(export, contents, *given, **keys):
    rows = [(f"{n}.png", export.add(f"m{n}.png", content).name) for n, content in enumerate(contents)]
    return inspected(export, rows, *given, **keys)


def classes_of(found):
    assert not found.errors, messages(found)
    return found.targets.take(np.arange(len(found.cases)))[:, 0].numpy()


def indexed(mask, colours, **options):
    picture, file = Image.fromarray(mask.astype(np.uint8)), io.BytesIO()
    picture.putpalette(np.uint8(colours).tobytes())
    picture.save(file, "PNG", **options)
    return file.getvalue()


def layer(colour, alpha):
    return raster(np.dstack([np.full((*SHAPE, len(colour)), colour), alpha]).astype(np.uint8))


def test_transparent_is_background(export):
    soft = np.asarray(Image.fromarray(255 * FIRST).filter(ImageFilter.GaussianBlur(0.5)))
    forms = [
        *(layer(colour, 255 * FIRST) for colour in (BLACK, WHITE, RED, [0], [255])),
        layer(RED, 100 * FIRST),
        layer(BLACK, soft),
        indexed(FIRST, [WHITE, BLACK], transparency=0),
        indexed(1 - FIRST, [RED, GREEN], transparency=1),
        raster(np.dstack([255 * FIRST, np.full_like(FIRST, 255)])),
    ]
    found = classes_of(with_masks(export, [*forms, layer(WHITE, 0 * FIRST)]))
    assert np.array_equal(np.delete(found, 2, 0), [FIRST] * len(forms)) and not found[2].any()


def test_masks_that_are_all_empty_or_mostly_full_are_named(export):
    assert "2 empty masks, and none that marks" in messages(with_masks(export, [raster(0 * FIRST)] * 2))
    said = messages(with_masks(export, [raster(FIRST), raster(1 - FIRST), raster(0 * FIRST)]))
    assert "1 mask mostly full of one structure: m1.png" in said and "empty mask" not in said


def test_a_colour_has_one_class_whatever_its_index(export):
    colours = [BLACK, RED, GREEN]
    forms = [
        (indexed(BOTH, colours), BOTH),
        (indexed(FIRST, colours), FIRST),
        (indexed(SECOND, [BLACK, GREEN]), 2 * SECOND),
        (indexed(2 * FIRST + SECOND, [BLACK, GREEN, RED]), BOTH),
        (indexed(2 - BOTH, colours[::-1]), BOTH),
        (raster(np.uint8(colours)[BOTH]), BOTH),
        (raster(BOTH), BOTH),
    ]
    contents, truths = zip(*forms, strict=True)
    found = with_masks(export, contents, THREE)
    assert np.array_equal(classes_of(found), truths)
    assert "3 masks whose palette differs from the others', read by colour: m2.png; m3.png" in messages(found)
    assert np.array_equal(classes_of(with_masks(export, contents[:3], THREE, {"version": 1}))[2], SECOND)


def test_colours_that_nothing_numbers_are_refused_until_the_site_file_names_them(export):
    for contents in (
        [indexed(FIRST, [BLACK, RED]), indexed(SECOND, [BLACK, GREEN])],
        [indexed(FIRST, [BLACK, RED, GREEN]), indexed(SECOND, [BLACK, GREEN, RED])],
    ):
        export = Export(export.folder / "next")
        assert "m0.png has #ff0000; m1.png has #00ff00" in messages(with_masks(export, contents, THREE))
        export.configure(classes={"cyst": "red", "tumour": "#00FF00"})
        found = check_site(export.site_file, DataSpec(ImageSettings(), THREE, task="segmentation"))
        assert np.array_equal(classes_of(found), [FIRST, 2 * SECOND])


def test_one_palette_for_all_keeps_its_indices_though_it_is_short_or_repeats_a_colour(export):
    for colours in ([BLACK, RED, GREEN], [BLACK, RED, RED]):
        found = with_masks(export, [indexed(BOTH, colours), indexed(2 * SECOND, colours)], (*THREE, "node"))
        assert np.array_equal(classes_of(found), [BOTH, 2 * SECOND])


def test_outside_a_cropped_image_is_background_whatever_zero_means(export):
    export.add("0.png", dicom(breast(150, 160)))
    export.add("m.png", raster(np.full((150, 160), 255, np.uint8)))
    export.add("1.png", dicom(breast(150, 160, 1)))
    keys = {"classes": {"background": 255, "lesion": 0}}
    found = inspected(export, [("0.png", "m.png"), ("1.png", "m.png")], None, {"kind": "mammogram"}, **keys)
    assert not classes_of(found).any()


A, B = "benign (1)_mask.png", "benign (1)_mask_1.png"


@pytest.mark.parametrize(
    ("cells", "keys"),
    [
        ([[f"{A}; {B}"]], {}),
        ([[f"['D:/masks/{A}', 'D:/masks/{B}']"]], {}),
        ([[f"{A[:-4]}|{B[:-4]}"]], {}),
        ([[A], [B]], {}),
        ([[""]], {"columns": {"mask": "<image>_mask*"}}),
        ([[A, B]], {"columns": {"mask": ["mask", "other"]}, "further": ["other"]}),
    ],
    ids=["a cell", "a list", "no extensions", "rows", "a pattern", "columns"],
)
def test_an_images_several_masks_are_joined(export, cells, keys):
    other = "Doe, J_mask.png"
    for name, mask in ((A, 255 * FIRST), (B, SECOND), (other, SECOND)):
        export.add(name, raster(mask))
    rows = [("Doe, J.png", other, *[""] * len(cells[0][1:])), *(("benign (1).png", *row) for row in cells)]
    found = inspected(export, rows, **keys)
    assert np.array_equal(classes_of(found), [SECOND, FIRST | SECOND])
    assert "duplicate" not in messages(found) and "without a row" not in messages(found)


def test_an_image_is_not_used_without_one_of_its_masks_or_with_anothers(export):
    for name in ("1_mask.png", "10_mask.png"):
        export.add(name, raster(FIRST))
    for rows in ([("1.png", "x/gone.png; x/1_mask.png")], [("1.png", "1_mask.png"), ("1.png", "gone.png")]):
        found = inspected(export, rows)
        assert not found.cases and "gone.png (" in messages(found)
    found = inspected(export, [("1.png", ""), ("10.png", "")], columns={"mask": "<image>*_mask.png"})
    assert "1 row whose pattern also fits the mask of another" in messages(found)


def test_ignored_pixels_are_no_structure_and_survive_resizing_and_augmentation(export):
    contents = [raster(FIRST + 255 * SECOND), raster(255 * SECOND)]
    found = with_masks(export, contents, None, {"size": [48, 72]}, ignore=[255])
    assert found.counts() == {"background": 1, "foreground": 1}
    assert np.array_equal(classes_of(found)[0, ::2, ::2], FIRST + IGNORED * SECOND)
    masks = found.targets.take(np.arange(2))
    for kind in ("natural", "medical"):
        moved = augment_with_masks(masks / 255, masks, kind, torch.Generator().manual_seed(0))[1]
        assert moved.unique().tolist() == [0, 1, IGNORED]


def test_patches_lie_on_structures_and_keep_their_ignored_voxels(export):
    voxels, mask = boxed(0, (30, 30, 30))
    void = np.where(np.indices(mask.shape)[2] % 2 > mask, -1, mask.astype(np.int16))
    for number in range(2):
        export.add(f"{number}.nii", nifti(voxels + number, np.eye(4)))
    export.add("m.nii", nifti(void, np.eye(4)))
    inspected(export, [("0.nii", "m.nii"), ("1.nii", "m.nii")], ignore=[-1])
    split = load_site_data(export.site_file, DataSpec(ImageSettings(size=[4] * 3), task="segmentation")).train
    masks = split.batch(np.zeros(64, int), ("test",))[1]
    assert masks.unique().tolist() == [0, 1, IGNORED]
    assert (masks == 1).flatten(1).any(dim=1).sum() > 24


def test_ignored_pixels_count_in_neither_the_loss_nor_the_figures():
    masks = torch.tensor(np.array([BOTH, FIRST]))[:, None]
    logits = torch.randn(2, 3, *SHAPE, generator=torch.Generator().manual_seed(0), requires_grad=True)
    keys = {"include_background": False, "to_onehot_y": True, "softmax": True}
    assert TASK.loss()(logits, masks) == DiceCELoss(**keys)(logits, masks.long())
    masks[..., 30:] = IGNORED
    entropy = torch.nn.functional.cross_entropy(
        logits, masks[:, 0].long(), ignore_index=IGNORED, reduction="sum"
    )
    theirs = DiceLoss(**keys, ignore_index=IGNORED)(logits, masks.long()) + entropy / masks.numel()
    ours = TASK.loss(torch.ones(3))(logits, masks)
    assert ours.item() == pytest.approx(theirs.item(), abs=1e-6)
    [gradient] = torch.autograd.grad(ours, logits)
    assert gradient[..., :30].all() and not gradient[..., 30:].any()
    whole, cut = (TASK.predictions(logits[..., :n], masks[..., :n], None, True) for n in (36, 30))
    assert whole.equal(cut)
