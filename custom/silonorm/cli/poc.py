"""silonorm poc"""

import argparse
from pathlib import Path

from silonorm.cli.options import add_job_options, keywords

_STEPS = ("prepare", "start", "submit", "follow", "fetch", "stop")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "step", nargs="?", choices=_STEPS, help="one step alone (default: all, in this order)"
    )
    parser.add_argument("--study", type=Path, help="a study file (default: three sites of digits)")
    parser.add_argument(
        "--site-configs", type=Path, metavar="DIR", help="the folder of <site>.yaml files (default: digits)"
    )
    parser.add_argument(
        "--workspace", type=Path, default=Path("poc/workspace"), metavar="DIR", help="default: poc/workspace"
    )
    parser.add_argument(
        "--port", type=int, default=8002, help="the server's port on loopback (default: 8002)"
    )
    parser.add_argument("--out", type=Path, metavar="DIR", help="default: results/<the study's name>")
    add_job_options(parser)


def run(arguments: argparse.Namespace) -> int:
    from silonorm.core.process import print_progress
    from silonorm.flare.poc import Poc
    from silonorm.reports.console import closing_table
    from silonorm.workflows.poc import PocRun

    poc = PocRun(system=Poc(arguments.workspace, print_progress), **keywords(arguments, "step", "workspace"))
    if summary := poc.carry_out(arguments.step):
        print(closing_table(summary, Path(summary["folder"])))
    return 0
