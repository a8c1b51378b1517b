"""(ε, δ) by Opacus's Rényi accountant, and the words that must go with it."""

import math
import warnings
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from silonorm.privacy.settings import PrivacySettings, Unit

PROTECTS = {
    "site": "any change to a site's training images and labels, and so any one patient",
    "image": "adding or removing one training image; a patient with several is protected less",
}
OUTSIDE = (
    "the number of images of each class in each split, and the step and batch counts that follow from it",
    "the counts from validation and test, and so the images that they score",
    "the model that a site keeps for itself, and the scores of that model",
    "whether and when a site replies, and failures such as running out of memory",
)


class Charge(BaseModel):
    """`steps` uses of the Gaussian mechanism, each on a Poisson sample of the units."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    unit: Unit
    noise_multiplier: float = Field(ge=0)
    sample_rate: float = Field(gt=0, le=1)
    steps: int = Field(ge=0)

    def times(self, count: int) -> "Charge":
        return self.model_copy(update={"steps": self.steps * count})


def epsilon(charges: Iterable[Charge], delta: float, unit: Unit = "image") -> float:
    """ε of all the charges together. What protects a site protects each image, but not the reverse."""
    spent = [charge for charge in charges if charge.steps]
    if not spent:
        return 0.0
    if any(not charge.noise_multiplier or (unit, charge.unit) == ("site", "image") for charge in spent):
        return math.inf
    from opacus.accountants.analysis.rdp import get_privacy_spent

    total: Any = sum(
        charge.steps * _one_step(charge.noise_multiplier, charge.sample_rate) for charge in spent
    )
    with warnings.catch_warnings():
        # That another order might give a tighter bound; this one holds all the same.
        warnings.simplefilter("ignore")
        return max(0.0, float(get_privacy_spent(orders=_orders(), rdp=total, delta=delta)[0]))


def describe(settings: PrivacySettings, spent: float | None) -> dict[str, Any]:
    """The guarantee, as results state it. Without noise there is none, and ε is None."""
    return {
        **settings.model_dump(mode="json", exclude={"max_epsilon"}),
        "epsilon": spent if settings.noise_multiplier else None,
        "accountant": "Opacus RDPAccountant",
        "protects": PROTECTS[settings.unit],
        "outside": list(OUTSIDE),
    }


def format_epsilon(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:.3g}"


def _orders() -> list[float]:
    from opacus.accountants import RDPAccountant

    return RDPAccountant.DEFAULT_ALPHAS


@lru_cache(maxsize=4096)
def _one_step(noise_multiplier: float, sample_rate: float) -> np.ndarray:
    from opacus.accountants.analysis.rdp import compute_rdp

    return compute_rdp(q=sample_rate, noise_multiplier=noise_multiplier, steps=1, orders=_orders())
