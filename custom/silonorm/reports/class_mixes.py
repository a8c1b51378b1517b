"""Whether the sites' class mixes differ enough for pooled figures to reward recognising the site."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from silonorm.reports.figures import is_classification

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
