"""silonorm job"""

import argparse
import sys
from pathlib import Path

from silonorm.cli.options import add_job_options, keywords
from silonorm.flare.layout import CONFIG, STUDY_FILE


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("study", type=Path, help="a study file")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="the job folder to write")
    add_job_options(parser)


def run(arguments: argparse.Namespace) -> int:
    from silonorm.study import load_study
    from silonorm.study.preflight import opening_remarks
    from silonorm.workflows.api import job

    job(**keywords(arguments))
    for line in opening_remarks(load_study(arguments.out / CONFIG / STUDY_FILE)):
        print(line, file=sys.stderr)
    print(arguments.out)
    return 0
