"""silonorm methods"""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The command takes none."""


def run(arguments: argparse.Namespace) -> int:
    from silonorm.methods import METHODS

    width = max(map(len, METHODS))
    for name, method in METHODS.items():
        sends = "; ".join(sent.what for sent in method().plan().leaving) or "no part of the model"
        print(f"{name:<{width}}  Sends {sends}. Choose it {method.choose_when}.")
    return 0
