"""silonorm evaluate"""

import argparse
from pathlib import Path

from silonorm.cli.options import add_overrides, keywords


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL_DIR", help="a run's or a site's output folder")
    add("site_file", type=Path, metavar="SITE_CONFIG", help="the site file of the labelled data")
    add("--out", type=Path, metavar="DIR", help="default: results/<the site file's name>-evaluation")
    add("--split", choices=("all", "test"), help="the patients to score (default: all; with --against, test)")
    add("--against", type=Path, metavar="MODEL_DIR", help="your own model, for the paired difference from it")
    add_overrides(parser, "evaluation.level=exam")


def run(arguments: argparse.Namespace) -> int:
    from silonorm.core.process import print_progress
    from silonorm.reports.console import closing_table
    from silonorm.workflows.evaluate import evaluate

    summary = evaluate(**keywords(arguments), progress=print_progress)
    print(closing_table(summary, Path(summary["folder"])))
    return 0
