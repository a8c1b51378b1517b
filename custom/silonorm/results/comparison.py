"""A comparison's results: the type of comparison.json. The defaults stand for what earlier releases lack.

Two kinds of uncertainty are kept apart. An estimate's `ci95` comes from resampling test patients. Its
`seed_sd` and `seed_ci95` come from training again with other seeds.
"""

from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import numpy as np
from pydantic import BaseModel, Field

from silonorm.core.files import read_json
from silonorm.privacy.policy import MIN_CELL
from silonorm.results.schema import Conditions, Estimate, Metrics, Scored, SiteDifference, Stored
from silonorm.tasks.metrics import ranking_form

FORMAT = 1
FILE_NAME = "comparison.json"
# Each site's model on its own test data, and on every site's.
VIEWS = {"metrics": "test", "cross_site": "cross-site"}
STATUSES = ("finished", "diverged", "failed", "pending")
# The methods that serve as yardsticks, with their roles: all data pooled, and each site on its own.
_BASELINES = {"centralized": "pooled", "local_only": "alone"}


class Outcome(Scored):
    """One run. Until it has written a summary, it has only the first four keys."""

    seed: int
    folder: str
    status: str
    error: str | None
    rounds_completed: int | None = None
    selected_round: int | None = None
    untrained: list[str] = Field(default_factory=list)
    counts_hidden: bool = False
    min_cell: int = MIN_CELL
    classes: int = 2
    setup: Conditions | None = None


class Arm(BaseModel):
    """A method or a named variant of it, at one value of each varied setting."""

    name: str
    method: str
    fixed: dict[str, str]
    swept: dict[str, str]
    tuned: dict[str, str]

    @property
    def label(self) -> str:
        return " ".join([self.name, *(f"{key}={value}" for key, value in (self.swept | self.tuned).items())])

    @property
    def role(self) -> str | None:
        return _BASELINES.get(self.method)


class Row(Scored, Arm):
    """An arm's results."""

    # It won its tuning, or had none.
    chosen: bool
    # The label of the row that it is set against, and by view the paired differences.
    versus: str | None
    difference: dict[str, Metrics] | None
    runs: list[Outcome]

    @property
    def finished(self) -> list[Outcome]:
        return [run for run in self.runs if run.status == "finished"]

    def as_json(self) -> dict[str, Any]:
        counts = {status: sum(run.status == status for run in self.runs) for status in STATUSES}
        return {"label": self.label} | counts | self.model_dump(exclude_unset=True)


class Comparison(Stored):
    format: int = FORMAT
    name: str
    metric: str
    baseline: str
    seeds: list[int]
    tuning_seeds: list[int]
    # By run's folder, a digest of the data and weights that it read.
    inputs: dict[str, str] = Field(default_factory=dict)
    arms: list[Row]
    # Whether joining the study helped each site.
    joining: list[SiteDifference] = Field(default_factory=list)

    @property
    def chosen(self) -> list[Row]:
        return [arm for arm in self.arms if arm.chosen]

    @property
    def runs(self) -> list[Outcome]:
        return [run for arm in self.arms for run in arm.runs]

    def form_of(self, part: str) -> str:
        return form_in(self.metric, part, self.runs)

    def as_json(self) -> dict[str, Any]:
        statuses = {run.status for run in self.runs}
        status = "failed" if "failed" in statuses else "finished"
        status = "unfinished" if "pending" in statuses else status
        return self.model_dump() | {"status": status, "arms": [arm.as_json() for arm in self.arms]}


def read_comparison(folder: Path) -> Comparison:
    return Comparison.read(read_json(folder / FILE_NAME, FORMAT), folder)


def form_in(metric: str, part: str, runs: Iterable[Outcome]) -> str:
    """The one form of the metric by which these runs' validation or test figures are ranked."""
    figures = [run.part(part) for run in runs if run.part(part)]
    return ranking_form(metric, figures) if figures else metric


def mean_of(runs: Sequence[Outcome], part: str, metric: str) -> Estimate:
    return over_seeds([run.part(part).get(metric) for run in runs])


def over_seeds(estimates: Sequence[Estimate | None]) -> Estimate:
    """The mean of one metric's estimates, with the spread between them.

    Seeds score the same test patients, so more seeds do not make the test set larger. The interval is
    therefore the mean of the seeds' intervals, and does not shrink with their number.
    """
    defined = [entry for entry in estimates if entry and entry["value"] is not None]
    values = [entry["value"] for entry in defined]
    intervals = [entry["ci95"] for entry in defined if entry.get("ci95")]
    result: Estimate = {
        "value": fmean(values) if values else None,
        "ci95": np.mean(intervals, axis=0).tolist() if intervals else None,
        "seeds": len(values),
        "seed_sd": None,
        "seed_ci95": None,
    }
    if len(values) > 1:
        from scipy.special import stdtrit

        margin = float(stdtrit(len(values) - 1, 0.975)) * stdev(values) / len(values) ** 0.5
        result |= {"seed_sd": stdev(values), "seed_ci95": [fmean(values) - margin, fmean(values) + margin]}
    cautions = [entry["caution"] for entry in estimates if entry and "caution" in entry]
    return result | ({"caution": cautions[0]} if cautions else {})


def verdict(difference: Estimate) -> str | None:
    """Ahead or behind only if neither other patients nor other seeds would explain the difference."""
    if not (intervals := [bounds for bounds in (difference["ci95"], difference["seed_ci95"]) if bounds]):
        return None
    if all(low > 0 for low, _ in intervals):
        return "ahead"
    return "behind" if all(high < 0 for _, high in intervals) else "unclear"
