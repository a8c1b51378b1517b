"""How the time of `silonorm check` grows with an export's size.

The images are tiny, so that the work on rows and names is not hidden behind decoding. Times are CPU seconds,
without Python's start.
"""

import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pydicom
from benchmarks import made_up, runner
from benchmarks.runner import Bench, Keys, Rows
from PIL import Image

import silonorm

# The cache reads a file again while it is only moments old.
SETTLING_SECONDS = 3


def names(bench: Bench) -> Rows:
    exact = {"image": "<patient_id>/<image>_MG.png"}
    checks = {
        "By name, empty cache": exact,
        "By name, full cache": exact,
        "By names with `*`, full cache": {"image": "<image>_*"},
    }
    return measure(bench, write_pngs, bench.sized(1000, 8), checks, study=None)


def headers(bench: Bench) -> Rows:
    checks = {
        f"By DICOM headers, {cache} cache": {"exam": "accession", "side": "side"}
        for cache in ("empty", "full")
    }
    return measure(bench, write_dicoms, bench.sized(10_000, 16), checks, bench.folder / "headers.yaml")


def measure(
    bench: Bench, write: Callable[[Path, int], None], few: int, checks: dict[str, Keys], study: Path | None
) -> Rows:
    """`checks` holds each check's `columns`. They share a cache, which the first one fills."""

    def seconds(folder: Path, columns: Keys) -> float:
        site = {"images": "images", "labels": "labels.csv", "cache": "cache", "columns": columns}
        runner.write(folder / "hospital.yaml", site)
        start = time.process_time()
        found = silonorm.check(folder / "hospital.yaml", study=study)
        if not found["ok"]:
            sys.exit(f"The check did not pass: {found['problems']}")
        return time.process_time() - start

    with tempfile.TemporaryDirectory(dir=bench.out) as scratch:
        warm_up, small, large = (Path(scratch, name) for name in ("warm-up", "small", "large"))
        for folder, files in ((warm_up, 16), (small, few), (large, bench.sized(10 * few, few))):
            write(folder, files)
        time.sleep(bench.sized(SETTLING_SECONDS, 0))
        # Imports would make the smaller export look slow.
        seconds(warm_up, next(iter(checks.values())))
        return {
            name: {
                "files": few,
                "seconds": round(seconds(small, columns), 2),
                "seconds_for_ten_times": round(seconds(large, columns), 2),
            }
            for name, columns in checks.items()
        }


def write_pngs(folder: Path, files: int) -> None:
    random, rows = np.random.default_rng(0), []
    for number in range(files):
        image, patient = number + 1_000_000, number // 4
        path = folder / f"images/{patient}/{image}_MG.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(0, 256, (8, 8), dtype=np.uint8)).save(path)
        rows.append(
            {"image": image, "patient_id": patient, "label": "benign" if number % 50 else "malignant"}
        )
    made_up.write_sheet(folder / "labels.csv", rows)


def write_dicoms(folder: Path, files: int) -> None:
    """Four views an exam, two exams a patient, and a row for each breast."""
    random, dataset, rows = np.random.default_rng(0), pydicom.Dataset(), []
    dataset.SOPClassUID = pydicom.uid.DigitalMammographyXRayImageStorageForPresentation
    dataset.Modality, dataset.Manufacturer, dataset.PatientAge = "MG", "HOLOGIC", "055Y"
    down, across = np.mgrid[:24, :16]
    breast = np.hypot((down - 12) / 10, across / 10) < 1
    for number in range(files):
        exam, side, view = number // 4, "LR"[number // 2 % 2], ("CC", "MLO")[number % 2]
        dataset.PatientID, dataset.AccessionNumber = f"P{exam // 2}", f"A{exam}"
        dataset.StudyInstanceUID, dataset.ImageLaterality, dataset.ViewPosition = f"1.2.{exam}", side, view
        pixels = (breast * random.integers(1000, 4000, breast.shape)).astype(np.uint16)
        dataset.set_pixel_data(pixels if side == "L" else np.fliplr(pixels).copy(), "MONOCHROME2", 12)
        path = folder / f"images/{exam // 2}/{exam}/{side}{view}"
        path.parent.mkdir(parents=True, exist_ok=True)
        dataset.save_as(path, enforce_file_format=True)
        if view == "CC":
            rows.append(
                {"accession": f"A{exam}", "side": side, "label": "benign" if exam % 25 else "malignant"}
            )
    made_up.write_sheet(folder / "labels.csv", rows)


if __name__ == "__main__":
    runner.main(__file__, __doc__, {"names": names, "headers": headers})
