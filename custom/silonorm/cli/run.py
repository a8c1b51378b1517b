"""silonorm run"""

import argparse
from pathlib import Path

from silonorm.cli.options import add_job_options, add_site_options, keywords
from silonorm.flare.layout import MAX_RESUMES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("study", type=Path, nargs="?", help="a study file (default: the built-in digits)")
    parser.add_argument("--engine", choices=("flare", "local"), default="flare", help="default: flare")
    parser.add_argument("--out", type=Path, metavar="DIR", help="default: results/<the study's name>")
    add_job_options(parser)
    add_site_options(parser)
    purpose = f"with --kit: how often to resume the study after a fault (default: {MAX_RESUMES})"
    parser.add_argument("--max-resumes", type=int, default=MAX_RESUMES, metavar="N", help=purpose)


def run(arguments: argparse.Namespace) -> int:
    from silonorm.core.process import print_progress
    from silonorm.reports.console import closing_table
    from silonorm.workflows.run import run as run_study

    summary = run_study(**keywords(arguments), progress=print_progress)
    print(closing_table(summary, Path(summary["folder"])))
    return 0
