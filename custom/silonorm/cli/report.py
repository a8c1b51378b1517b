"""Write report.html again, for a run or a comparison."""

from argparse import ArgumentParser, Namespace
from pathlib import Path


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="the folder of a run or of a comparison")


def run(arguments: Namespace) -> int:
    from silonorm.reports.pages import write_report

    print(write_report(arguments.folder))
    return 0
