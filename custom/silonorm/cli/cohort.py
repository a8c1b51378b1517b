"""silonorm cohort"""

import argparse
from pathlib import Path

from silonorm.cli.options import add_overrides, add_site_options, keywords


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("study", type=Path, help="a study file")
    add_site_options(parser)
    parser.add_argument("--out", type=Path, metavar="DIR", help="default: results/<the study's name>-cohort")
    add_overrides(parser, "evaluation.age_bands=[50,65]")


def run(arguments: argparse.Namespace) -> int:
    from silonorm.core.process import print_progress
    from silonorm.data.spelling import printable
    from silonorm.reports.cohort import notes, table
    from silonorm.workflows.inquiries import cohort

    found = cohort(**keywords(arguments), progress=print_progress)
    warnings = (f"warning: {printable(text)}" for text in found["warnings"])
    print(table(found).text(), "", *notes(found), *warnings, f"Results: {found['folder']}", sep="\n")
    return 0
