"""Check a hospital's images and label sheet before any training."""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from silonorm.core.process import throttled

if TYPE_CHECKING:
    from silonorm.data.check.inspection import Inspection
    from silonorm.data.images.settings import ImageSettings


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("site_file", type=Path, metavar="SITE_CONFIG", help="the hospital's site file")
    add_study_argument(parser)
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.add_argument("--all", action="store_true", help="list every case of a problem, not the first five")


def add_study_argument(parser: ArgumentParser) -> None:
    parser.add_argument("--study", type=Path, help="use this study's image settings, classes and subgroups")


def run(arguments: Namespace) -> int:
    from silonorm.data.check.problems import EXAMPLES

    inspection = inspect(arguments.site_file, arguments.study)
    result = inspection.as_json(None if arguments.all else EXAMPLES)
    if arguments.json:
        print(json.dumps(result))
    else:
        print(*_summary(inspection), *map("{severity}: {message}".format_map, result["problems"]), sep="\n")
        print(_verdict(inspection))
    return 1 if inspection.errors else 0


def _verdict(inspection: "Inspection") -> str:
    from silonorm.reports.figures import counted

    if inspection.errors:
        return "Not ready: correct the errors."
    if warnings := len(inspection.problems):
        return f"No errors, but read the {counted(warnings, 'warning')} above before you train."
    return "Ready to train." if inspection.patients("train") else "Ready to test a model."


def study_settings(
    path: Path | None, site: str = ""
) -> tuple["ImageSettings", tuple[str, ...] | None, dict[str, Any]]:
    """Its images and classes, and the rest that a check takes."""
    from silonorm.data.images.settings import ImageSettings

    if path is None:
        return ImageSettings(), None, {}
    from silonorm.study import load_study

    study = load_study(path)
    return (
        study.images,
        study.classes,
        {"cases": study.evaluation.at_site(site in study.test_sites), "task": study.task},
    )


def inspect(site_file: Path, study: Path | None) -> "Inspection":
    from silonorm.data.check.inspection import inspect_site
    from silonorm.data.site_file import read_site_file

    site = read_site_file(site_file)
    images, classes, rest = study_settings(study, site_file.stem)
    return inspect_site(site, images, classes, throttled(), record=False, **rest)


def describe(settled: "ImageSettings") -> str:
    if settled.kind == "volume":
        spacing, patch = (
            " × ".join(f"{each:g}" for each in sides or ()) for sides in (settled.spacing, settled.shape)
        )
        return f"volumes at {spacing} mm, in patches of {patch}"
    height, width = settled.shape or ("?", "?")
    return f"{settled.kind}, {height} × {width}, {'colour' if settled.channels == 3 else 'grey'}"


def _summary(inspection: "Inspection") -> list[str]:
    from silonorm.data.splits import SPLITS
    from silonorm.reports.figures import Table

    if not inspection.samples or inspection.images is None:
        return []
    has_exams = bool(inspection.exams())
    table = Table("", ["", "patients", *["exams"] * has_exams, *inspection.classes], [])
    for split in (*SPLITS, None):
        counts = [
            inspection.patients(split),
            *[inspection.exams(split)] * has_exams,
            *inspection.counts(split).values(),
        ]
        table.rows.append([split or "all", *(f"{count:,}" for count in counts)])
    return [
        f"{len(inspection.samples):,} usable images ({describe(inspection.images.settled)}), "
        f"cached in {inspection.images.cache.folder}",
        table.text(),
    ]
