"""silonorm job"""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("study", type=Path, help="a study file")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="the job folder to write")
    add_job_options(parser)


def add_job_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="such as rounds=100")
    parser.add_argument("--resume", action="store_true", help="go on from the study's checkpoint")
    parser.add_argument(
        "--readmit",
        action="append",
        default=[],
        metavar="SITE",
        help="with --resume: take back a site that lost its state",
    )


def run(arguments: argparse.Namespace) -> int:
    from silonorm.workflows.api import job

    job(
        arguments.study,
        arguments.out,
        overrides=arguments.set,
        resume=arguments.resume,
        readmit=arguments.readmit,
    )
    print(arguments.out)
    return 0
