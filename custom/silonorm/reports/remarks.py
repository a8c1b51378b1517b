"""What a reader must know about a run before trusting its figures."""

from collections.abc import Mapping
from typing import Any

_MOST_SITES = 10


def was_tested(site: Mapping[str, Any]) -> bool:
    return bool(site["metrics"] or site.get("counts_hidden"))


def untrained_sites(summary: Mapping[str, Any]) -> list[str]:
    return [name for name, site in summary.get("sites", {}).items() if site.get("untrained")]


def remarks(summary: Mapping[str, Any]) -> list[str]:
    sentences = []
    if changes := summary.get("data_changes"):
        each = [f"{change['site']} changed after round {change['after_round']}" for change in changes]
        sentences.append(f"The data of {_listed(each, '; those of ')}. Test images may have been trained on.")
    if untrained := untrained_sites(summary):
        sentences.append(f"Never trained, and so left out of the figures: {_listed(untrained, ', ')}.")
    return sentences


def _listed(sites: list[str], separator: str) -> str:
    more = len(sites) - _MOST_SITES
    return separator.join(sites[:_MOST_SITES]) + (f" (and {more} more in summary.json)" if more > 0 else "")
