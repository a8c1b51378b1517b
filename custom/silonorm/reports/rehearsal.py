"""What `silonorm rehearse` prints."""

from collections.abc import Mapping
from typing import Any

from silonorm.data.spelling import printable
from silonorm.reports.figures import MISSING, duration, size
from silonorm.reports.table import Table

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
