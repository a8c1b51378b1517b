"""silonorm key"""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("site_file", type=Path, metavar="SITE.yaml", help="your site file")


def run(arguments: argparse.Namespace) -> int:
    from silonorm.data.site_file import key_path, read_site_file
    from silonorm.privacy.masks import SiteKey, fingerprint

    path = key_path(arguments.site_file, read_site_file(arguments.site_file))
    print(f"sha256:{fingerprint(SiteKey(path).public)}")
    print(f"The key is {path}. Back it up, and keep it secret.")
    print("Give the first line to the other sites yourself, and not by way of the coordinator.")
    return 0
