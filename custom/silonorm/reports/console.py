"""Progress lines and the closing table."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from silonorm.core.files import natural_order
from silonorm.data.spelling import printable
from silonorm.reports import figures
from silonorm.reports.figures import MISSING, Table, duration, size
from silonorm.reports.remarks import remarks, shortcut, untrained_sites
from silonorm.tasks.settings import WITHIN_SITE

MAX_SITE_ROWS = 20
# The settings without which a method's name does not say what ran.
_FORM_SETTINGS = ("correction", "option")


def closing_table(summary: dict[str, Any], folder: Path) -> str:
    """The text that ends a finished run."""
    from silonorm.reports.published import published

    summary = published(summary)
    form = ", ".join(
        f"{key} {summary['settings'][key]}" for key in _FORM_SETTINGS if key in summary["settings"]
    )
    rounds = summary["rounds_completed"]
    work = f"{rounds} rounds in {summary['seconds']:.0f} s" if rounds else "no training"
    lines = [
        f"{summary['method']}{f' ({form})' if form else ''}: {work}; "
        f"the model of round {summary['selected_round']}, with 95% intervals",
        "",
        *_scores(summary),
        *_at_threshold(summary),
        *_by_class(summary),
        *map(printable, remarks(summary)),
    ]
    if against := summary.get("against"):
        from silonorm.reports.comparison import joining_table

        lines += ["", joining_table([against], summary["setup"]["evaluation"]["select_by"]).text()]
    if absent := sorted({absence["site"] for absence in summary["absences"]}, key=natural_order):
        lines.append(f"Absent at times: {', '.join(absent)}")
    if protection := figures.protection(summary):
        lines += ["", *protection]
    return "\n".join([*lines, "", f"Results: {folder}"])


def _scores(summary: dict[str, Any]) -> list[str]:
    """The table, and beneath it the cautions about all sites together. A site's own are only marked."""
    shown = figures.headline(summary)
    if figures.is_classification(summary) and len(summary["classes"]) > 2:
        shown = ("accuracy", "auc")
    warning, untrained = shortcut(summary), untrained_sites(summary)
    sites = {name: site for name, site in summary["sites"].items() if name not in untrained}
    members = [name for name, site in sites.items() if not site.get("external")]
    together = _both_forms("all sites", "within sites", summary["metrics"])[: min(len(members), 2)]
    if warning:
        together.reverse()
    if summary["cross_site"] and any("cross_site" in site for site in sites.values()):
        together += _both_forms("cross-site", "  within sites", summary["cross_site"])
    cautions = ((metrics.get(name) or {}).get("caution") for _, metrics in together for name in shown)
    marks = {text: f"[{number}]" for number, text in enumerate(dict.fromkeys(filter(None, cautions)), 1)}

    def row(label: str, metrics: dict[str, Any], counted: dict[str, Any]) -> list[str]:
        cases = figures.count(figures.tested(counted)["images"])
        return [label, cases, *(_cell(name, metrics.get(name), marks) for name in shown)]

    rows = [row(label, metrics, summary["metrics"]) for label, metrics in together]
    hidden = [name for name, site in sites.items() if site.get("counts_hidden")]
    listed = [name for name in sites if name not in hidden]
    for name in listed[:MAX_SITE_ROWS]:
        rows.append(row(name if name in members else f"{name} (external)", *[sites[name]["metrics"]] * 2))
    lines = [
        Table(
            "", ["", f"test {figures.level(summary)}s", *(figures.METRIC_NAMES[name] for name in shown)], rows
        ).text()
    ]
    if len(listed) > MAX_SITE_ROWS:
        lines.append(f"and {len(listed) - MAX_SITE_ROWS} more sites in summary.json")
    notes = [warning] if warning else []
    notes += ["Each site has its own figures in scores.jsonl, in its folder."] if hidden else []
    notes += [f"{mark} {printable(text)}" for text, mark in marks.items()]
    notes += figures.count_notes(cells[1] for cells in rows)
    if any(cell.endswith("†") for cells in rows for cell in cells[2:]):
        notes.append("† Has a caution, such as too few patients; summary.json gives it.")
    return [*lines, "", *notes] if notes else lines


def _at_threshold(summary: dict[str, Any]) -> list[str]:
    from silonorm.reports.tables import threshold_sentence, threshold_table

    if not (table := threshold_table(summary, MAX_SITE_ROWS)):
        return []
    return ["", printable(threshold_sentence(summary) or ""), table.text()]


def _by_class(summary: dict[str, Any]) -> list[str]:
    from silonorm.reports.tables import class_tables

    return [f"\n{table.text()}" for table in class_tables(summary)]


def _both_forms(pooled: str, within: str, metrics: dict[str, Any]) -> list[tuple[str, dict[str, Any]]]:
    forms = {name: metrics.get(form) for name, form in WITHIN_SITE.items()}
    return [(pooled, metrics), (within, forms | {"accuracy": {}})][: 1 + any(forms.values())]


def _cell(name: str, entry: dict[str, Any] | None, marks: dict[str, str]) -> str:
    if not entry:
        return "absent" if entry is None else figures.MISSING
    bounds = f" ({figures.bounds(name, entry)})" if entry["ci95"] else ""
    mark = f" {marks.get(entry['caution'], '†')}" if "caution" in entry else ""
    return figures.stated(name, entry) + bounds + mark


# What `silonorm rehearse` prints.


_HEADER = ["", "silonorm", "device", "policy", "data", "a step", "memory", "round trip", "down", "up"]
_ADVICE = {
    "lockstep": "lockstep, which gives the model that pooling would",
    "compressed_lockstep": "lockstep with `compression: {{rank: {rank}}}`; the links are too slow without",
    "local_steps": "local steps, as with bn_scaffold; the links are too slow for a round trip at every step",
}


def rehearsal_text(content: Mapping[str, Any]) -> str:
    sites = content["sites"]
    remarks = [f"problem: {name}: {site['problem']}" for name, site in sites.items() if site["problem"]]
    remarks += [f"problem: {text}" for text in content["problems"]]
    remarks += [
        f"warning: {name} computes on its CPU: {site['gpu_problem']}."
        for name, site in sites.items()
        if site.get("gpu_problem")
    ]
    remarks += [f"warning: {text}." for text in content["warnings"]]
    parts = [
        Table("", _HEADER, [[name, *_cells(site)] for name, site in sites.items()]).text(),
        "\n".join(printable(line) for remark in remarks for line in remark.splitlines()),
        _forecast(content["forecast"], content["ok"]) if content["forecast"] else "",
        "Ready to run." if content["ok"] else "Not ready: correct the problems, and rehearse again.",
    ]
    return "\n\n".join(filter(None, parts))


def _cells(site: Mapping[str, Any]) -> list[str]:
    if "version" not in site:
        return [MISSING] * (len(_HEADER) - 1)
    trial, link = site["trial"], site.get("link")
    data = f"{sum(site['images'].values()):,} images" if "images" in site else "not ready"
    return [
        site["version"],
        site["device"] or MISSING,
        *(("refuses", "not read") if site["refusal"] else ("allows", data)),
        _short(trial["step_seconds"]) if trial and trial["steps_a_round"] else MISSING,
        f"{size(trial['memory_used'])} of {size(trial['memory'])}" if trial else MISSING,
        _short(link["round_trip_seconds"]) if link else MISSING,
        *(
            f"{8e-6 * link[f'{way}_bytes_a_second']:,.1f} Mbit/s" if link else MISSING
            for way in ("down", "up")
        ),
    ]


def _forecast(forecast: Mapping[str, Any], is_whole: bool) -> str:
    each = {way: duration(seconds) for way, seconds in forecast["alternatives"].items()}
    lines = [
        f"The study will take at least {duration(forecast['seconds'])}"
        f"{'' if is_whole else ', by the sites that could be timed'}. A round takes "
        f"{_short(forecast['round_seconds'])} at {forecast['slowest_site']}, the slowest, and sends "
        f"{size(forecast['update_bytes'])} each way.",
        f"Its {forecast['steps']:,} steps would take {each['lockstep']} in lockstep, "
        f"{each['compressed_lockstep']} compressed, and {each['local_steps']} at "
        f"{forecast['local_steps']} local steps a round.",
        f"Advice: {_ADVICE[forecast['advice']].format_map(forecast)}.",
    ]
    if forecast["leaves_out_exchanges"]:
        lines.insert(1, "That leaves out the method's exchanges in mid-round, which can take far longer.")
    if 2 * forecast["round_seconds"] > forecast["round_timeout"]:
        lines.append(f"Raise federation.round_timeout, which is {forecast['round_timeout']:g} s.")
    return "\n".join(lines)


def _short(seconds: float) -> str:
    return f"{1000 * seconds:.0f} ms" if seconds < 1 else duration(seconds)
