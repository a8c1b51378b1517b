"""silonorm rehearse"""

import argparse
from pathlib import Path

from silonorm.cli.options import add_overrides, add_site_options, keywords


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("study", type=Path, help="a study file")
    add_site_options(parser)
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="default: results/<the study's name>-rehearsal"
    )
    add_overrides(parser, "method=lockstep")


def run(arguments: argparse.Namespace) -> int:
    from silonorm.core.process import print_progress
    from silonorm.reports.console import rehearsal_text
    from silonorm.workflows.inquiries import rehearse

    found = rehearse(**keywords(arguments), progress=print_progress)
    print(rehearsal_text(found))
    if not arguments.kit:
        print("The sites ran on this machine, so the links and the advice say nothing of a real network.")
    print(f"Results: {found['folder']}")
    return 0 if found["ok"] else 1
