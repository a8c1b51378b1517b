"""How the time of `silonorm check` grows with the rows, and how soon it refuses a huge image.

    python benchmarks/check_scaling.py [--rows 1000] [--headers 10000]

The images are tiny, so that the work on rows and names is not hidden behind decoding. Times are CPU seconds
on one thread, without Python's start. Exits with 1 if a ratio is above 15.
"""

import argparse
import io
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pydicom
from PIL import Image

from silonorm import preprocess
from silonorm.data.case import CaseSettings
from silonorm.data.check.inspection import inspect_site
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


def write_pacs_export(folder: Path, files: int) -> None:
    """Four views an exam, two exams a patient, and a row for each breast."""
    random, dataset = np.random.default_rng(0), pydicom.Dataset()
    dataset.SOPClassUID = pydicom.uid.DigitalMammographyXRayImageStorageForPresentation
    dataset.Modality, dataset.Manufacturer, dataset.PatientAge = "MG", "HOLOGIC", "055Y"
    rows, columns = np.mgrid[:24, :16]
    breast, lines = np.hypot((rows - 12) / 10, columns / 10) < 1, ["accession,side,label"]
    for number in range(files):
        exam, side, view = number // 4, "LR"[number // 2 % 2], ("CC", "MLO")[number % 2]
        dataset.PatientID, dataset.AccessionNumber = f"P{exam // 2}", f"A{exam}"
        dataset.StudyInstanceUID, dataset.ImageLaterality, dataset.ViewPosition = f"1.2.{exam}", side, view
        pixels = (breast * random.integers(1000, 4000, breast.shape)).astype(np.uint16)
        dataset.set_pixel_data(pixels[:, :: 1 if side == "L" else -1].copy(), "MONOCHROME2", 12)
        path = folder / f"images/{exam // 2}/{exam}/{side}{view}"
        path.parent.mkdir(parents=True, exist_ok=True)
        dataset.save_as(path, enforce_file_format=True)
        lines += [f"A{exam},{side},{'benign' if exam % 25 else 'malignant'}"] * (view == "CC")
    (folder / "labels.csv").write_text("\n".join(lines))


def time_joining(folder: Path, files: int) -> tuple[float, float]:
    """CPU seconds, and the longest wait for a line of progress."""
    columns = Columns(exam="accession", side="side")
    site_file = SiteFile(
        images=folder / "images", labels=(folder / "labels.csv",), cache=folder / "cache", columns=columns
    )
    cases = CaseSettings(level="breast", subgroups=("age", "vendor"))
    start, moments = time.process_time(), [time.monotonic()]
    found = inspect_site(
        site_file, ImageSettings(size=(24, 16)), None, lambda _: moments.append(time.monotonic()), cases=cases
    )
    if (len(found.samples), found.problems) != (files, []):
        sys.exit(f"The check did not pass every image: {[each.summary for each in found.problems]}")
    return time.process_time() - start, np.diff([*moments, time.monotonic()]).max()


def header_ratios(few: int) -> Iterator[float]:
    with tempfile.TemporaryDirectory() as scratch:
        folders = {files: Path(scratch) / str(files) for files in (few, 10 * few)}
        for files, folder in folders.items():
            write_pacs_export(folder, files)
        time.sleep(SETTLED_NS / 1e9)
        # Imports would make the smaller export look slow, and the ratio small.
        preprocess(folders[few] / "images/0/0/LCC", size=(24, 16))
        for case in ("empty cache", "full cache"):
            (small, _), (large, silence) = (time_joining(folder, files) for files, folder in folders.items())
            print(
                f"by headers, {case}: {few:,} files {small:.1f} s, {10 * few:,} files {large:.1f} s, "
                f"ratio {large / small:.1f}; at most {silence:.1f} s without progress",
                flush=True,
            )
            yield large / small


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
    parser.add_argument("--headers", type=int, default=10_000, help="of the smaller DICOM export")
    few, headers = vars(parser.parse_args()).values()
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
    ratios += header_ratios(headers)
    time_refusal()
    return int(max(ratios) > LIMIT)


if __name__ == "__main__":
    sys.exit(main())
