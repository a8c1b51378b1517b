"""silonorm job"""

import argparse
from pathlib import Path

from silonorm.cli.options import add_job_options, keywords


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("study", type=Path, help="a study file")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="the job folder to write")
    add_job_options(parser)


def run(arguments: argparse.Namespace) -> int:
    from silonorm.workflows.api import job

    job(**keywords(arguments))
    print(arguments.out)
    return 0
