"""silonorm run"""

import argparse
from pathlib import Path

from silonorm.cli.options import add_job_options, keywords


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("study", type=Path, nargs="?", help="a study file (default: the built-in digits)")
    parser.add_argument("--engine", choices=("flare", "local"), default="flare", help="default: flare")
    parser.add_argument("--out", type=Path, metavar="DIR", help="default: results/<the study's name>")
    add_job_options(parser)
    parser.add_argument(
        "--site-configs",
        type=Path,
        metavar="DIR",
        help="for a study with `sites:`, the folder of <site>.yaml files",
    )


def run(arguments: argparse.Namespace) -> int:
    from silonorm.core.progress import print_progress
    from silonorm.reports.console import closing_table
    from silonorm.workflows.run import run as run_study

    summary = run_study(**keywords(arguments), progress=print_progress)
    print(closing_table(summary, Path(summary["folder"])))
    return 0
