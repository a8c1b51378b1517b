"""silonorm audit"""

import argparse
from pathlib import Path
from typing import Any

from silonorm.cli.options import add_overrides, keywords


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("study", type=Path, nargs="?", help="a study file (default: the built-in digits)")
    add("--out", type=Path, metavar="DIR", help="default: results/<the study's name>-audit")
    add_overrides(parser, "local.batch_size=8")
    add("--site", metavar="NAME", help="default: the study's first")
    add("--site-file", type=Path, metavar="FILE", help="your site file, for a study with `sites:`")
    add("--weights", type=Path, metavar="PATH", help="a run's folder or a weights file to start from")
    add(
        "--compare",
        action="append",
        metavar="'KEY=VALUE ...'",
        help="other settings to try, in place of the usual ones; `none` tries only the study's",
    )
    add("--classes", default="", metavar="A,B,...", help="the classes of the round's first images")
    add("--iterations", type=int, default=1000, metavar="N", help="for each start (default: 1000)")
    add("--restarts", type=int, default=2, metavar="N", help="starts for each attack (default: 2)")
    add("--trials", type=int, default=1, metavar="N", help="rounds attacked for each setting (default: 1)")
    add("--minutes", type=float, default=10, metavar="M", help="the time for all attacks (default: 10)")
    add("--grant-labels", action="store_true", help="give the attack the true labels, which a server lacks")


def run(arguments: argparse.Namespace) -> int:
    from silonorm.auditing.run import audit
    from silonorm.core.process import print_progress

    if arguments.compare:
        arguments.compare = [text.split() for text in arguments.compare if text.strip() not in ("none", "")]
    arguments.classes = [name.strip() for name in arguments.classes.split(",") if name.strip()]
    print(_closing_text(audit(**keywords(arguments), progress=print_progress)))
    return 0


def _closing_text(found: dict[str, Any]) -> str:
    from silonorm.auditing.report import STAYS_HERE, protection_in_words
    from silonorm.reports.figures import Table

    table = Table("", ["", "steps × batch", "protection", "PSNR (control)", "SSIM (control)", "result"], [])
    for setting in found["settings"]:
        figures, cells = setting["figures"], [""] * 4
        if figures:
            cells = [
                f"{setting['steps']} × {setting['batch_size']}",
                protection_in_words(setting),
                f"{figures['psnr']:.1f} ({figures['control_psnr']:.1f})",
                f"{figures['ssim']:.2f} ({figures['control_ssim']:.2f})",
            ]
        table.rows.append([setting["title"], *cells, setting["verdict"]])
    lines = [found["answer"], "", table.text(), ""]
    if found["labels_granted"]:
        lines.append("The attack was given the true labels, which a server lacks.")
    report = f"Report: {Path(found['folder']) / 'report.html'}"
    return "\n".join([*lines, found["caution"], STAYS_HERE, report])
