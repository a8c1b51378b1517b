"""Sites for POC mode: scikit-learn's digits, as the files that a hospital would have."""

import csv
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from silonorm.core.files import write_text

_SITE_FILE = """\
images: {site}/images
labels: {site}/labels.csv
columns: {{image: image, patient: patient_id, label: label}}
classes: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
"""


def write_digit_sites(folder: Path, sites: Sequence[str], every: int = 1) -> None:
    """Write `<site>.yaml`, PNGs and a label sheet for each site. The sites hold disjoint classes."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    pixels = np.round(digits.images * (255 / 16)).astype(np.uint8)
    for place, site in enumerate(sites):
        images = folder / site / "images"
        images.mkdir(parents=True, exist_ok=True)
        with (folder / site / "labels.csv").open("w", newline="") as file:
            sheet = csv.writer(file)
            sheet.writerow(["image", "patient_id", "label"])
            for row in np.flatnonzero(digits.target % min(len(sites), 10) == place % 10)[::every]:
                Image.fromarray(pixels[row]).save(images / f"scan-{row:04}.png")
                sheet.writerow([f"scan-{row:04}.png", f"person-{row:04}", digits.target[row]])
        write_text(folder / f"{site}.yaml", _SITE_FILE.format(site=site))
