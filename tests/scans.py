"""Made-up sites for the tasks other than classification: images with a bright box, and its mask."""

import csv
import io
import json

import nibabel
import numpy as np
import torch
from pydicom import uid

from hospital_exports import Export, dataset, encoded, raster
from support import make_study

SITES = ["a", "b", "c"]
COLUMNS = ["image", "patient_id", "mask", "label", "box", "bright"]
# Stored towards the left, the head and the back, in voxels of 1 × 2 × 1.5 mm.
ASKEW = np.array([[-1, 0, 0, 40], [0, 0, -1.5, 7], [0, 2, 0, -20], [0, 0, 0, 1]])


class Bright(torch.nn.Module):
    """Marks the voxels of a box without having to learn it."""

    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.tensor(4.0))

    def forward(self, images):
        return self.gain * torch.cat([0.45 - images, images - 0.45], dim=1)


def boxed(seed, shape, has_box=True, is_bright=False):
    """Never in the middle, so that a flip would show."""
    random, mask = np.random.default_rng(seed), np.zeros(shape, np.uint8)
    corner = [random.integers(1, side // 3) for side in shape]
    mask[tuple(slice(start, start + side // 3) for start, side in zip(corner, shape, strict=True))] = has_box
    return (random.integers(60, size=shape) + 60 * is_bright + 130 * mask).astype(np.uint8), mask


def nifti(values, affine=ASKEW):
    return nibabel.Nifti1Image(values, affine).to_bytes()


def series(values, affine=ASKEW, places=None, **own):
    """A CT file for each place along the third axis, stored with an offset that its header takes back."""
    to_patient, identity = np.diag([-1.0, -1, 1, 1]) @ affine, uid.generate_uid()
    spacing = np.linalg.norm(to_patient[:3, :2], axis=0)
    for index, place in enumerate(range(values.shape[2]) if places is None else places):
        tags = {
            "SeriesInstanceUID": identity,
            "ImagePositionPatient": (to_patient @ [0, 0, place, 1])[:3].tolist(),
            "ImageOrientationPatient": (to_patient[:3, :2] / spacing).T.ravel().tolist(),
            "PixelSpacing": spacing[::-1].tolist(),
            "RescaleSlope": 1,
            "RescaleIntercept": -1024,
        }
        yield encoded(
            dataset((values[..., index].T.astype(int) + 1024).astype(np.uint16), modality="CT", **tags | own)
        )


def add_series(export, name, values, affine=ASKEW, **keys):
    """The files' names are not in the order of the slices."""
    files = list(series(values, affine, **keys))
    names = np.random.default_rng(0).permutation(len(files))
    return [export.add(f"{name}/IM{number}", file) for number, file in zip(names, files, strict=True)]


def fill(export, kind="png", count=30, seed=0, shape=None):
    """`kind` is png, nifti or dicom. The rows suit all three tasks."""
    rows = []
    for number in range(count):
        has_box, is_bright = number % 4 > 0, number % 3 == 0
        image, mask = boxed(
            [seed, number], shape or ((24, 36) if kind == "png" else (20, 9, 12)), has_box, is_bright
        )
        ending = ".png" if kind == "png" else ".nii"
        names = [f"scan{number}{ending * (kind != 'dicom')}", f"masks/mask{number}{ending}"]
        if kind == "dicom":
            add_series(export, names[0], image)
        else:
            export.add(names[0], (raster if kind == "png" else nifti)(image))
        export.add(names[1], (raster if kind == "png" else nifti)(mask))
        rows.append(
            [
                names[0],
                f"SECRET{seed}-{number // 2}",
                names[1],
                ["clear", "box"][has_box],
                +has_box,
                +is_bright,
            ]
        )
    splits = [("train", "train", "test", "validation", "test")[number // 2 % 5] for number in range(count)]
    export.write_sheet([[*row, split] for row, split in zip(rows, splits, strict=True)], [*COLUMNS, "split"])
    export.configure(columns={"split": "split"})
    return export


def write_sites(folder, kinds=("png",) * 3, count=30):
    """A folder of site files."""
    for seed, (name, kind) in enumerate(zip(SITES, kinds, strict=True)):
        fill(Export(folder / name), kind, count, seed)
        keys = {
            key: f"{name}/{path}"
            for key, path in (("images", "images"), ("labels", "labels.csv"), ("cache", "cache"))
        }
        keys |= {"columns": {"split": "split"}, "policy": {"models": ["unet", "small_cnn", "scans:Bright"]}}
        (folder / f"{name}.yaml").write_text(json.dumps(keys))
    return folder


def study_of(task, method="lockstep", **keys):
    model = {"name": "unet" if task == "segmentation" else "small_cnn", "arguments": {"width": 4}}
    own = {"simulate": None, "sites": SITES, "model": model, "images": {"size": [16, 24]}, "rounds": 2}
    classes = ["box", "bright"] if task == "multilabel" else ["clear", "box"]
    return make_study(task=task, method=method, classes=classes, **own | keys)


def rows_of(text):
    return list(csv.DictReader(io.StringIO(text)))


def own_test_scores(run, site):
    return [
        row for row in rows_of((run / "sites" / site / "scores.csv").read_text()) if row["split"] == "test"
    ]
