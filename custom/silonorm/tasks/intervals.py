"""95% intervals from a figure's rows: its value in the data, then in each resample (NaN if undefined)."""

from collections.abc import Sequence
from typing import Any

import numpy as np

# docs/results/intervals.md shows the intervals on both sides of this limit.
FEW_PATIENTS = 20


def estimate(rows: np.ndarray, patients: Sequence[float] | None = None) -> dict[str, Any]:
    """`value` and `ci95`. For a share, give the `patients` of each group that it is a mean over."""
    if np.isnan(rows[0]):
        return {"value": None, "ci95": None}
    value, resamples = float(rows[0]), rows[1:][~np.isnan(rows[1:])]
    if len(resamples) < 2:
        return {"value": value, "ci95": None}
    # The (R + 1)·p-th smallest value, which does not narrow the interval when R is small.
    low, high = np.quantile(resamples, [0.025, 0.975], method="weibull")
    if patients is not None:
        groups = np.array(patients, dtype=float)
        if 0 < value < 1:
            low, high = _wilson(value, resamples.var(ddof=1), _t_quantile(groups))
        # No resample shows a kind of patient that the sample missed. With chance 5%, n patients miss a kind
        # that makes up 1 − 0.05^(1/n) of their group: the rule of three.
        unseen = (1 - 0.05 ** (1 / groups.min())) / len(groups)
        low, high = min(low, value * (1 - unseen)), max(high, value + (1 - value) * unseen)
    return {"value": value, "ci95": [float(low), float(high)]}


def cautioned(rows: np.ndarray, patients: int, who: str = "", is_share: bool = True) -> dict[str, Any]:
    """An estimate that rests on so many patients, whom `who` describes."""
    found, who = estimate(rows, [patients] if is_share else None), f" {who}".rstrip()
    if found["value"] is None:
        reason = f"all cases are{who}" if patients else f"there are no cases{who}"
        return found | {"caution": f"Undefined: {reason}."}
    if patients < FEW_PATIENTS:
        return found | {"caution": f"Rests on only {patients} patient{'s' * (patients != 1)}{who}."}
    return found


def _wilson(share: float, variance: float, quantile: float) -> tuple[float, float]:
    """Wilson's interval, for the number of trials that gives a share this variance.

    A share that is high by luck also varies little in resamples, so percentiles lie too close to it.
    """
    pull = quantile**2 * variance / (share * (1 - share))
    margin = np.sqrt(quantile**2 * variance + pull**2 / 4)
    return (share + pull / 2 - margin) / (1 + pull), (share + pull / 2 + margin) / (1 + pull)


def _t_quantile(groups: np.ndarray) -> float:
    """With Satterthwaite's degrees of freedom, as if patients varied alike in each group."""
    from scipy.special import stdtrit

    freedom = (1 / groups).sum() ** 2 / (1 / groups**2 / np.maximum(groups - 1, 1)).sum()
    return float(stdtrit(freedom, 0.975))
