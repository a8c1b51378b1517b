"""How the time of `silonorm check` grows with the rows, and how soon it refuses a huge image.

    python benchmarks/check_scaling.py [--rows 1000]

The images are tiny, so that the work on rows and names is not hidden behind decoding. Times are CPU seconds
on one thread, without Python's start. Exits with 1 if a ratio is above 15.
"""

import argparse
import io
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pydicom
from PIL import Image

from silonorm.data.checks.inspection import inspect_site
from silonorm.data.images.cache import SETTLED_NS
from silonorm.data.images.files import read_header
from silonorm.data.images.picture import ImageError
from silonorm.data.images.settings import ImageSettings
from silonorm.data.site_file import Columns, SiteFile

LIMIT = 15
# Each takes another way from a row to its file.
PATTERNS = {
    "exact names": "<patient_id>/<image>_MG.png",
    "loose names": "<image>_mg",
    "wildcards": "<image>_*",
}


def write_export(folder: Path, rows: int) -> None:
    random = np.random.default_rng(0)
    lines = ["image,patient_id,label"]
    for row in range(rows):
        path = folder / f"images/{row // 4}/{row + 1_000_000}_MG.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(0, 256, (8, 8), dtype=np.uint8)).save(path)
        lines.append(f"{row + 1_000_000},{row // 4},{'benign' if row % 50 else 'malignant'}")
    (folder / "labels.csv").write_text("\n".join(lines))


def time_check(folder: Path, rows: int, pattern: str) -> float:
    site_file = SiteFile(
        images=folder / "images",
        labels=(folder / "labels.csv",),
        cache=folder / "cache",
        columns=Columns(image=pattern),
    )
    start = time.process_time()
    if len(inspect_site(site_file, ImageSettings()).samples) != rows:
        sys.exit("The check did not find every image.")
    return time.process_time() - start


def time_refusal() -> None:
    dataset, file = pydicom.Dataset(), io.BytesIO()
    dataset.SOPClassUID = pydicom.uid.DigitalMammographyXRayImageStorageForPresentation
    dataset.set_pixel_data(np.zeros((8, 8), np.uint16), "MONOCHROME2", 12)
    dataset.Rows = dataset.Columns = 65_535
    dataset.save_as(file, enforce_file_format=True)
    for _ in ("loads the reader", "is timed"):
        start = time.process_time()
        try:
            read_header(file.getvalue())
            sys.exit("The huge image was not refused.")
        except ImageError as error:
            result = f"Refused in {1000 * (time.process_time() - start):.1f} ms: {error}"
    print(result)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rows", type=int, default=1000, help="of the smaller sheet")
    few = parser.parse_args().rows
    os.environ["OMP_NUM_THREADS"] = "1"
    ratios = []
    with tempfile.TemporaryDirectory() as scratch:
        folders = {rows: Path(scratch) / str(rows) for rows in (few, 10 * few)}
        for rows, folder in folders.items():
            write_export(folder, rows)
        # The cache reads a file again while it is only moments old.
        time.sleep(SETTLED_NS / 1e9)
        cases = {"empty cache": PATTERNS["exact names"]} | {
            f"full cache, {name}": p for name, p in PATTERNS.items()
        }
        for case, pattern in cases.items():
            small, large = (time_check(folder, rows, pattern) for rows, folder in folders.items())
            ratios.append(large / small)
            print(
                f"{case}: {few:,} rows {small:.2f} s, {10 * few:,} rows {large:.2f} s, ratio {ratios[-1]:.1f}"
            )
    time_refusal()
    return int(max(ratios) > LIMIT)


if __name__ == "__main__":
    sys.exit(main())
