"""silonorm export"""

import argparse
from pathlib import Path

from silonorm.cli.options import keywords


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL_DIR", help="a run's or a site's output folder")
    add("--format", type=str.lower, choices=("onnx", "bundle"), required=True, help="bundle: for MONAI")
    add("--out", type=Path, required=True, metavar="PATH", help="the new ONNX file, or the bundle's folder")


def run(arguments: argparse.Namespace) -> int:
    from silonorm.inference.export import export

    print(export(**keywords(arguments)))
    return 0
