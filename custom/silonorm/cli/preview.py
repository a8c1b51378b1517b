"""Show what the model sees: one image, or a contact sheet of a site."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from silonorm.cli.check import add_study_argument, describe, inspect, study_settings
from silonorm.core.errors import ConfigError


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "source", type=Path, metavar="IMAGE|SITE_CONFIG", help="an image or a site file (.yaml)"
    )
    parser.add_argument(
        "--out", type=Path, required=True, metavar="FILE.png", help="where to write the picture"
    )
    add_study_argument(parser)


def run(arguments: Namespace) -> int:
    from silonorm.data.check.inspection import passed
    from silonorm.data.check.preview import as_image, contact_sheet, save_png
    from silonorm.data.check.reading import remarks
    from silonorm.data.images.files import NIFTI_SUFFIXES
    from silonorm.data.images.preprocessing import model_input, prepare_file

    source, out = arguments.source, arguments.out
    if not source.is_file():
        raise ConfigError(f"{source} is not a file. Name one image or a site file.")
    if out.suffix.lower() != ".png":
        raise ConfigError(f"--out {out} must end in .png.")
    if out.exists() and out.samefile(source):
        raise ConfigError(f"--out {out} would overwrite the image itself. Choose another name.")
    if source.suffix.lower() in (".yaml", ".yml"):
        inspection = inspect(source, arguments.study)
        if not inspection.samples:
            passed(inspection)
        if inspection.errors:
            print("Some images are left out, or unfit for training: see `silonorm check`.", file=sys.stderr)
        assert inspection.images is not None
        picture, settled = contact_sheet(inspection), inspection.images.settled
    elif source.name.lower().endswith(NIFTI_SUFFIXES):
        raise ConfigError("To see volumes, give the site file that names them.")
    else:
        prepared, settled, header = prepare_file(source, study_settings(arguments.study)[0])
        if remark := remarks(header, prepared.flaws, settled):
            print(f"{remark[0].upper()}{remark[1:]}.", file=sys.stderr)
        picture = as_image(model_input(prepared.pixels, settled))
    save_png(picture, out)
    print(f"Prepared as {describe(settled)}.", file=sys.stderr)
    print(out)
    return 0
