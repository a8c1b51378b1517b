"""What several commands share. Their flags have the names of the Python API's keywords."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any


def keywords(arguments: Namespace, *left_out: str) -> dict[str, Any]:
    """A command's own arguments, for the function that does its work."""
    others = ("command", "run_command", "verbose", *left_out)
    return {name: value for name, value in vars(arguments).items() if name not in others}


def add_overrides(parser: ArgumentParser, example: str) -> None:
    parser.add_argument(
        "--set", dest="overrides", action="append", default=[], metavar="KEY=VALUE", help=f"such as {example}"
    )


def add_site_options(parser: ArgumentParser) -> None:
    """For a study with `sites:`."""
    parser.add_argument("--site-configs", type=Path, metavar="DIR", help="the folder of <site>.yaml files")
    parser.add_argument(
        "--kit", type=Path, metavar="DIR", help="the administrator's kit, to reach real sites"
    )


def add_job_options(parser: ArgumentParser) -> None:
    add_overrides(parser, "rounds=100")
    parser.add_argument("--resume", action="store_true", help="go on from the study's checkpoint")
    purpose = "with --resume: take back a site that lost its state"
    parser.add_argument("--readmit", action="append", default=[], metavar="SITE", help=purpose)
    purpose = "train nothing: the study's sites score this finished model"
    parser.add_argument("--evaluate", type=Path, metavar="MODEL_DIR", help=purpose)
