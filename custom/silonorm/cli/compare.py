"""Compare methods over seeds and settings, with intervals and a report."""

import shutil
import sys
import textwrap
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from silonorm.cli.options import add_site_options

if TYPE_CHECKING:
    from rich.progress import Progress as Bar


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("study", type=Path, metavar="STUDY", help="a study file")
    parser.add_argument(
        "--methods",
        metavar="A,B,...",
        help="the methods; NAME=METHOD names a variant, as in gn=fedavg "
        "(default: the study's own, and for real sites local_only too)",
    )
    parser.add_argument(
        "--seeds", type=int, default=3, metavar="N", help="seeds, from the study's (default: 3)"
    )
    for flag, value, text in (
        ("--set", "VALUE", "change a key of the study, for all methods or for NAME alone"),
        ("--sweep", "A,B,...", "give a row to each value"),
        ("--tune", "A,B,...", "try each value, and keep each method's best on validation data"),
    ):
        parser.add_argument(flag, action="append", default=[], metavar=f"[NAME:]KEY={value}", help=text)
    parser.add_argument(
        "--tune-seeds", type=int, metavar="N", help="tune on the first N seeds only (default: on all)"
    )
    parser.add_argument(
        "--baseline",
        metavar="NAME",
        help="what differences are taken from (default: centralized, at real sites local_only, or the first)",
    )
    parser.add_argument("--workers", type=int, metavar="N", help="runs at a time (default: one a core)")
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="default: results/compare-<study file's name>"
    )
    parser.add_argument("--resume", action="store_true", help="keep the runs that DIR holds, and do the rest")
    add_site_options(parser)


def run(arguments: Namespace) -> int:
    from rich.console import Console
    from rich.progress import Progress as Bar

    from silonorm.comparing.plan import plan_comparison
    from silonorm.data.spelling import printable
    from silonorm.reports.comparison_page import comparison_answer, comparison_tables
    from silonorm.workflows.compare import carry_out

    plan = plan_comparison(
        arguments.study,
        [] if arguments.methods is None else arguments.methods.split(","),
        seeds=arguments.seeds,
        overrides=arguments.set,
        sweeps=arguments.sweep,
        tunes=arguments.tune,
        tune_seeds=arguments.tune_seeds,
        baseline=arguments.baseline,
    )
    options = {key: getattr(arguments, key) for key in ("workers", "out", "resume", "site_configs", "kit")}
    with Bar(console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as bar:
        comparison = carry_out(plan, _Printer(bar, plan.metric), **options)
    print(
        textwrap.fill(
            printable(" ".join(comparison_answer(comparison))), shutil.get_terminal_size((110, 0)).columns
        )
    )
    for table in comparison_tables(comparison):
        print(f"\n{table.text()}")
    print(f"\nReport: {Path(comparison['folder']) / 'report.html'}")
    return 0 if comparison["status"] == "finished" else 1


class _Printer:
    """A line for each run that ends, and in a terminal a bar beneath."""

    def __init__(self, bar: "Bar", metric: str) -> None:
        self._bar, self._metric = bar, metric
        self._task = bar.add_task("Training", total=1)

    def note(self, text: str) -> None:
        print(text, file=sys.stderr, flush=True)

    def advanced(self, share: float) -> None:
        self._bar.update(self._task, completed=share)

    def ended(self, label: str, run: dict[str, Any], done: int, total: int) -> None:
        from silonorm.reports import figures
        from silonorm.tasks.settings import ranking_form

        outcome = f"{run['status']}: {run['error']}"
        if run["status"] == "finished":
            outcome = f"finished in {figures.duration(run['seconds'])}"
            metric = ranking_form(self._metric, [run["validation"] or {}])
            if validation := (run["validation"] or {}).get(metric):
                name = figures.METRIC_NAMES[metric]
                outcome += f", validation {name} {figures.with_unit(metric, validation['value'])}"
        self.note(f"[{done}/{total}] {label}, seed {run['seed']}: {outcome}")
