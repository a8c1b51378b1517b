"""Reads what a run left in its folder."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from silonorm.core.files import read_json, read_tensors
from silonorm.core.settings import read_yaml
from silonorm.core.tensors import Tensors
from silonorm.tasks import TASKS
from silonorm.tasks.metrics import summarise
from silonorm.tasks.settings import WITHIN_SITE, EvaluationSettings
from silonorm.tasks.task import Task

_NEWEST_FORMAT = 1
_CROSS_SITE = "cross_site"
# The owner of counts that the server has only as a sum. No site can have this name.
SUMMED = "all sites"


@dataclass
class RunFolder:
    path: Path

    @cached_property
    def _stored(self) -> dict[str, Any]:
        return read_json(self.path / "summary.json", _NEWEST_FORMAT)

    @cached_property
    def summary(self) -> dict[str, Any]:
        """Where an earlier release stored no within-site test figures, the sites' counts give them."""
        stored = self._stored
        if not stored.get("metrics") or "task" in stored or WITHIN_SITE["auc"] in stored["metrics"]:
            return stored
        metrics = summarise(self.pooled_tally, stored["classes"], self.evaluation) | stored["metrics"]
        return stored | {"metrics": metrics} | ({"cross_site": metrics} if self._has_one_model else {})

    @property
    def _has_one_model(self) -> bool:
        return self._stored["cross_site"] == self._stored["metrics"]

    @cached_property
    def rounds(self) -> list[dict[str, Any]]:
        """The last record of each round. A run that was killed may have left half a line."""
        path = self.path / "rounds.jsonl"
        records = {}
        for line in path.read_bytes().splitlines() if path.exists() else []:
            try:
                record = json.loads(line)
                records[record["round"]] = record
            except (ValueError, KeyError, TypeError):
                continue
        return [records[number] for number in sorted(records)]

    @property
    def rounds_logged(self) -> int:
        path = self.path / "rounds.jsonl"
        return path.read_bytes().count(b"\n") if path.exists() else 0

    @cached_property
    def select_by(self) -> str:
        study = self.path / "study.yaml"
        evaluation = read_yaml(study).get("evaluation") if study.exists() else None
        return (evaluation or {}).get("select_by") or EvaluationSettings().select_by

    @property
    def evaluation(self) -> EvaluationSettings:
        """The settings that the test metrics were worked out with."""
        sensitivity = self._stored["metrics"].get("sensitivity", {})
        return EvaluationSettings(
            **{key: sensitivity[key] for key in ("specificity", "positive_class") if key in sensitivity}
        )

    @property
    def task(self) -> Task:
        return TASKS[self._stored.get("task", "classification")](self.evaluation)

    def resampled(self, counts: Tensors) -> dict[str, np.ndarray]:
        return self.task.resampled(counts, self._stored["classes"])

    @cached_property
    def _tallies(self) -> dict[str, dict[str, Tensor]]:
        tensors, _ = read_tensors(self.path / "test_counts.safetensors", _NEWEST_FORMAT)
        tallies: dict[str, dict[str, Tensor]] = {}
        for name, tensor in tensors.items():
            owner, _, key = name.rpartition("/")
            tallies.setdefault(owner, {})[key] = tensor
        return tallies

    @property
    def site_tallies(self) -> dict[str, Tensors]:
        return {site: self._tallies[site] for site in self._stored["sites"] if site in self._tallies}

    @cached_property
    def pooled_tally(self) -> Tensors:
        return self._tallies.get(SUMMED) or self._total(external=False)

    @property
    def external_tally(self) -> Tensors:
        return self._total(external=True)

    def _total(self, external: bool) -> Tensors:
        sites = self._stored["sites"]
        chosen = (
            counts
            for site, counts in self.site_tallies.items()
            if sites[site].get("external", False) == external
        )
        return self.task.total(chosen)

    @property
    def cross_site_tally(self) -> Tensors | None:
        return self.pooled_tally if self._has_one_model else self._tallies.get(_CROSS_SITE)
