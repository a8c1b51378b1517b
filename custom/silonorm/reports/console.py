"""Progress lines and the closing table."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from silonorm.privacy.accounting import format_epsilon

# These import torch, and `silonorm run` starts the simulator's process before it does that.
if TYPE_CHECKING:
    from silonorm.federation.server.checkpoint import Ledger
    from silonorm.study import Study

MAX_SITE_ROWS = 20
# The guarantee bounds a ratio of probabilities by e^ε.
MEANINGLESS_EPSILON = 50
_HEADINGS = {
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced",
    "auc": "AUC",
    "sensitivity": "sensitivity",
}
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
    shown = [name for name in _HEADINGS if name in ("accuracy", "auc") or len(summary["classes"]) == 2]
    sites = summary["sites"]
    tested = {name: sum(site["class_counts"]["test"]) for name, site in sites.items() if site["metrics"]}
    rows = [["", "test images", *(_HEADINGS[name] for name in shown)]]
    rows.append(_row("all sites", sum(tested.values()), summary["metrics"], shown))
    if summary["cross_site"] and any("cross_site" in site for site in sites.values()):
        rows.append(_row("cross-site", sum(tested.values()), summary["cross_site"], shown))
    for name, site in list(sites.items())[:MAX_SITE_ROWS]:
        rows.append(_row(name, tested.get(name, 0), site["metrics"], shown))
    widths = [max(len(row[column]) for row in rows) for column in range(len(rows[0]))]
    lines = [
        f"{summary['method']}{f' ({form})' if form else ''}: {summary['rounds_completed']} rounds in "
        f"{summary['seconds']:.0f} s; the model of round {summary['selected_round']}, with 95% intervals",
        "",
        *(
            "   ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
            for row in rows
        ),
    ]
    if len(sites) > MAX_SITE_ROWS:
        lines.append(f"and {len(sites) - MAX_SITE_ROWS} more sites in summary.json")
    if absent := sorted({absence["site"] for absence in summary["absences"]}):
        lines.append(f"Absent at times: {', '.join(absent)}")
    if summary.get("privacy"):
        lines += ["", *_privacy_lines(summary["privacy"])]
    return "\n".join([*lines, "", f"Results: {folder}"])


def _privacy_lines(privacy: dict[str, Any]) -> list[str]:
    if privacy["epsilon"] is None:
        return ["Privacy: clipping without noise, which gives no guarantee"]
    weak = " An ε this large promises nothing." if privacy["epsilon"] > MEANINGLESS_EPSILON else ""
    return [
        f"Privacy of the training messages: ε = {format_epsilon(privacy['epsilon'])}, "
        f"δ = {privacy['delta']:g}, for {privacy['protects']}.{weak}",
        "Outside the guarantee:",
        *(f"  - {item}" for item in privacy["outside"]),
    ]


def _row(name: str, images: int, metrics: dict[str, Any], shown: list[str]) -> list[str]:
    return [name, f"{images:,}", *(_cell(metric, metrics.get(metric)) for metric in shown)]


def _cell(name: str, metric: dict[str, Any] | None) -> str:
    if metric is None or metric["value"] is None:
        return "absent" if metric is None else "undefined"
    style = ".3f" if name == "auc" else ".1%"
    interval = f" ({metric['ci95'][0]:{style}} to {metric['ci95'][1]:{style}})" if metric["ci95"] else ""
    return f"{metric['value']:{style}}{interval}"
