"""Progress lines and the closing table."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from silonorm.reports import figures
from silonorm.reports.table import Table

# These import torch, and `silonorm run` starts the simulator's process before it does that.
if TYPE_CHECKING:
    from silonorm.federation.server.checkpoint import Ledger
    from silonorm.study import Study

MAX_SITE_ROWS = 20
# The settings without which a method's name does not say what ran.
_FORM_SETTINGS = ("correction", "option")


def budget_warnings(study: "Study", ledger: "Ledger") -> list[str]:
    return [
        f"The privacy budget of {name} covers {site.affordable_rounds} of the {study.rounds - ledger.round} "
        "rounds that are left; it will refuse any more"
        for name, site in ledger.roster.items()
        if site.affordable_rounds is not None
    ]


def round_line(record: dict[str, Any], study: "Study") -> str:
    parts = [f"Round {record['round']:>{len(str(study.rounds))}}/{study.rounds}"]
    if record["loss"] is not None:
        parts.append(f"loss {record['loss']:.4f}")
    if (value := record.get("validation", {}).get(study.evaluation.select_by)) is not None:
        parts.append(f"validation {study.evaluation.select_by} {value:.4f}")
    if record["absent"]:
        parts.append(f"without {', '.join(record['absent'])}")
    return "  ".join(parts)


def closing_table(summary: dict[str, Any], folder: Path) -> str:
    """The text that ends a finished run."""
    form = ", ".join(
        f"{key} {summary['settings'][key]}" for key in _FORM_SETTINGS if key in summary["settings"]
    )
    shown = [
        name for name in figures.METRIC_NAMES if name in ("accuracy", "auc") or len(summary["classes"]) == 2
    ]
    sites = summary["sites"]
    tested = {name: sum(site["class_counts"]["test"]) for name, site in sites.items() if site["metrics"]}
    scored = [("all sites", sum(tested.values()), summary["metrics"])]
    if summary["cross_site"] and any("cross_site" in site for site in sites.values()):
        scored.append(("cross-site", sum(tested.values()), summary["cross_site"]))
    scored += [(name, tested.get(name, 0), sites[name]["metrics"]) for name in list(sites)[:MAX_SITE_ROWS]]
    rows = [
        [label, f"{images:,}", *(_cell(name, found) for name in shown)] for label, images, found in scored
    ]
    lines = [
        f"{summary['method']}{f' ({form})' if form else ''}: {summary['rounds_completed']} rounds in "
        f"{summary['seconds']:.0f} s; the model of round {summary['selected_round']}, with 95% intervals",
        "",
        Table("", ["", "test images", *(figures.METRIC_NAMES[name] for name in shown)], rows).text(),
    ]
    if len(sites) > MAX_SITE_ROWS:
        lines.append(f"and {len(sites) - MAX_SITE_ROWS} more sites in summary.json")
    if absent := sorted({absence["site"] for absence in summary["absences"]}):
        lines.append(f"Absent at times: {', '.join(absent)}")
    if summary.get("privacy"):
        lines += ["", *figures.guarantee(summary["privacy"])]
    return "\n".join([*lines, "", f"Results: {folder}"])


def _cell(name: str, metrics: dict[str, Any]) -> str:
    if name not in metrics:
        return "absent"
    value, bounds = (metrics[name][key] for key in ("value", "ci95"))
    return figures.with_unit(name, value) + (f" ({figures.interval(name, bounds)})" if bounds else "")
