"""What a reader must know about a run before trusting its figures."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from silonorm.reports import figures
from silonorm.reports.figures import is_classification

_MOST_SITES = 10


def was_tested(site: Mapping[str, Any]) -> bool:
    return bool(site["metrics"] or site.get("counts_hidden"))


def untrained_sites(summary: Mapping[str, Any]) -> list[str]:
    return [name for name, site in summary.get("sites", {}).items() if site.get("untrained")]


def remarks(summary: Mapping[str, Any]) -> list[str]:
    sentences = _failed_by_the_threshold(summary)
    if changes := summary.get("data_changes"):
        each = [f"{change['site']} changed after round {change['after_round']}" for change in changes]
        sentences.append(f"The data of {_listed(each, '; those of ')}. Test images may have been trained on.")
    if untrained := untrained_sites(summary):
        sentences.append(f"Never trained, and so left out of the figures: {_listed(untrained, ', ')}.")
    sites = summary.get("sites", {})
    for name, site in sites.items():
        if site.get("external") and site.get("counts_hidden"):
            sentences.append(f"{name} is external and hides its counts, so its figures stay with it.")
    for subgroup in dict.fromkeys(
        each for site in sites.values() for each in site.get("lacks_subgroups", ())
    ):
        lacking = [name for name, site in sites.items() if subgroup in site.get("lacks_subgroups", ())]
        sentences.append(
            f"The subgroups by {subgroup} leave out {_listed(lacking, ', ')}, which did not give it."
        )
    if (summary.get("evaluated") or {}).get("images_seen"):
        sentences.append(
            "Some of these images trained the model or chose its round, which flatters it. "
            "Give --split test to leave them out."
        )
    return sentences


def _failed_by_the_threshold(summary: Mapping[str, Any]) -> list[str]:
    """Sites whose whole 95% interval lies below the figure of all sites."""
    sentences = []
    for name in figures.AT_THRESHOLD[:2]:
        if (whole := summary.get("metrics", {}).get(name)) and whole["value"] is not None:
            entries = {site: found["metrics"].get(name, {}) for site, found in summary["sites"].items()}
            below = [
                f"{site} ({figures.stated(name, entry)})"
                for site, entry in entries.items()
                if entry.get("ci95") and entry["ci95"][1] < whole["value"]
            ]
            if below:
                sentences.append(
                    f"The {figures.METRIC_NAMES[name]} is {figures.stated(name, whole)} over all sites, but "
                    f"clearly lower at {_listed(below, ', ')}."
                )
    return sentences


def _listed(sites: list[str], separator: str) -> str:
    more = len(sites) - _MOST_SITES
    return separator.join(sites[:_MOST_SITES]) + (f" (and {more} more in summary.json)" if more > 0 else "")


# Whether the sites' class mixes differ enough for pooled figures to reward recognising the site.


# Two equal sites with 30% and 35% cancers come just short of this.
HARMLESS_AUC = 0.53


def shortcut(summary: Mapping[str, Any]) -> str | None:
    """A warning, if the mixes differ."""
    if not is_classification(summary):
        return None
    members = (site for site in summary["sites"].values() if not site.get("external"))
    sites = [site["class_counts"] for site in members if site.get("class_counts")]
    auc = site_only_auc(np.array([np.sum([*splits.values()], axis=0) for splits in sites], ndmin=2))
    if auc <= HARMLESS_AUC:
        return None
    return f"The sites' class mixes differ: recognising the site alone would earn a pooled AUC of {auc:.2f}."


def site_only_auc(counts: np.ndarray) -> float:
    """From sites × classes images: the AUC of scoring each image by its site's share of the class."""
    sizes, areas = counts.sum(axis=1), []
    for own in counts.T:
        order = np.argsort(own / np.maximum(sizes, 1))
        positives, negatives = own[order], (sizes - own)[order]
        if pairs := positives.sum() * negatives.sum():
            areas.append(positives @ (negatives.cumsum() - negatives / 2) / pairs)
    return float(np.mean(areas)) if areas else 0.5
