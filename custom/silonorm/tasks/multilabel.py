"""Several labels for each image, each yes, no or unknown (NaN).

    loss = Σ over the known labels of the binary cross-entropy / the number of all labels

Each label is counted as a classification of the images for which it is known, under `<its place>:`. All take
the same resamples of the patients, so a mean over labels has an interval too.
"""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from silonorm.core.settings import Choice
from silonorm.core.tensors import Tensors
from silonorm.data.dataset import Split
from silonorm.tasks import metrics, operating_point
from silonorm.tasks.metrics import ALL_METRICS, Metrics, cautioned
from silonorm.tasks.operating_point import Calibration, Finding, OperatingPoint, Recount, TrainingSet
from silonorm.tasks.tally import Codec, mean_of_defined, ratio, resampled_sums, tally, under, with_prefix
from silonorm.tasks.task import Loss, Task

_ANSWERS = ("no", "yes")
_OVER_LABELS = "with the rarer answer, over all labels"


class Multilabel(Task):
    name = "multilabel"
    defaults = (Choice("simulate.partition", {"kind": "iid"}, "an image has no one class to deal by"),)
    fewest_classes = 1
    loss_in_words = "binary cross-entropy"
    figures_in_words = f"Unknown labels were left out of the loss and the figures. {Task.figures_in_words}"
    output_in_words = "the probabilities of {classes} each on its own"

    def _mean_loss(self, own: Loss | None) -> Loss:
        def of_own(logits: Tensor, targets: Tensor) -> Tensor:
            assert own
            known = ~targets.isnan()
            return own(logits[known], targets[known].to(logits)) * known.float().mean()

        def binary(logits: Tensor, targets: Tensor) -> Tensor:
            answers, known = targets.nan_to_num().to(logits), ~targets.isnan()
            losses = functional.binary_cross_entropy_with_logits(logits, answers, reduction="none")
            return (losses * known).mean()

        return of_own if own else binary

    def _labels_of(self, targets: Tensor) -> Tensor:
        return (targets == 1).any(dim=1).long()

    def class_counts(self, split: Split, classes: int) -> list[int]:
        return (_answers(split) == 1).sum(axis=0).tolist()

    def log_prior(self, split: Split, classes: int) -> Tensor:
        """log((yes + 1)/(no + 1)) for each label."""
        yes, no = ((_answers(split) == answer).sum(axis=0) + 1 for answer in (1, 0))
        return torch.from_numpy(np.log(yes / no))

    @staticmethod
    def probabilities(outputs: Tensor) -> Tensor:
        return outputs.sigmoid()

    def support(self, validation: Tensors, classes: Sequence[str]) -> float:
        """Those with the rarer answer, over all labels."""
        return sum(min(finding.patients) for finding in self.findings(validation, classes))

    def findings(self, counts: Tensors, classes: Sequence[str]) -> list[Finding]:
        return [Finding(name, place, under(counts, f"{place}:"), 2, 1) for place, name in enumerate(classes)]

    def fix_point(
        self,
        validation: Tensors | None,
        classes: Sequence[str],
        balance: str,
        trained_on: Sequence[TrainingSet],
        recount: Recount,
    ) -> OperatingPoint:
        prior = _prior_shift(balance, trained_on).tolist()
        if validation:
            fits = [
                each.fit(prior[each.output], self.evaluation) for each in self.findings(validation, classes)
            ]
        else:
            fits = [operating_point.Fit(1.0, shift, False, None) for shift in prior]
        slopes, intercepts, fitted, thresholds = zip(*fits, strict=True)
        return OperatingPoint(
            calibration=Calibration.of(np.array(slopes), np.array(intercepts), any(fitted)),
            thresholds={place: each for place, each in enumerate(thresholds) if each},
        )

    def stored_thresholds(self) -> dict[str, Any]:
        by_label = {each.positive_class: each.model_dump() for each in self.point.thresholds.values()}
        return {"threshold": None, "thresholds": by_label}

    def verdicts(self, scores: np.ndarray, classes: Sequence[str]) -> list[str]:
        return ["; ".join(compress(classes, row)) for row in self._decide(scores)]

    def _decide(self, scores: np.ndarray) -> np.ndarray:
        found = scores >= torch.from_numpy(self.point.shift).sigmoid().numpy()
        for place, threshold in self.point.thresholds.items():
            found[:, place] = threshold.recalls(_no_and_yes(scores[:, place]), 1)
        return found

    def label_texts(self, split: Split, classes: Sequence[str]) -> list[str]:
        rows = (zip(classes, row, strict=True) for row in _answers(split))
        return ["; ".join(f"{name}={each:.0f}" for name, each in row if each in (0, 1)) for row in rows]

    def counts(self, predictions: np.ndarray, split: Split, replicates: int, seed: int) -> Tensors:
        answers = _answers(split)
        keys = self._patient_keys(split.patients, answers, seed)
        risks = self.scores(predictions)
        verdicts = self._decide(risks)
        counts: Tensors = {}
        for place, known in enumerate(~np.isnan(answers.T)):
            rows = _no_and_yes(risks[known, place]), answers[known, place], split.patients[known]
            own = tally(*rows, replicates=replicates, keys=keys, verdicts=verdicts[known, place])
            counts |= with_prefix(own, f"{place}:")
        images = resampled_sums(np.ones((len(split), 1), np.int64), split.patients, keys, replicates)
        return counts | {"images": torch.tensor(images[:, 0]), "patients": torch.tensor([len(keys)])}

    def codec(self, classes: int, replicates: int) -> Codec:
        tallies = {f"{place}:": len(_ANSWERS) for place in range(classes)}
        return Codec(replicates, tallies, sums={"images": (1 + replicates,), "patients": (1,)})

    def resampled(self, counts: Tensors, classes: Sequence[str]) -> dict[str, np.ndarray]:
        by_label = [
            metrics.resampled_metrics(each.tally, _ANSWERS, self.evaluation)
            | metrics.precision_and_brier_rows(each.tally, 2, 1)
            for each in self.findings(counts, classes)
        ]
        names = (*ALL_METRICS, "average_precision", "brier")
        means = {name: mean_of_defined(np.array([each[name] for each in by_label])) for name in names}
        return means | {"images": counts["images"].numpy()}

    def metrics(self, counts: Tensors, classes: Sequence[str]) -> Metrics:
        """The mean over the labels for which a metric is defined, with each label's own under `by_class`."""
        findings, rows, found = self.findings(counts, classes), self.resampled(counts, classes), {}
        by_label = {
            each.name: metrics.summarise(each.tally, _ANSWERS, self.evaluation)
            | metrics.precision_and_brier(each.tally, _ANSWERS, 1)
            for each in findings
        }
        for metric in by_label[classes[0]]:
            entries = {name: each[metric] for name, each in by_label.items()}
            defined = [min(each.patients) for each in findings if entries[each.name]["value"] is not None]
            # The rarest label would give the mean the whole of its own uncertainty.
            patients = max(sum(defined), 1) if defined else 0
            found[metric] = cautioned(rows[metric], patients, _OVER_LABELS) | {"by_class": entries}
        found["accuracy"] |= {"images": int(counts["images"][0]), "patients": int(counts["patients"])}
        for form in ("sensitivity", "within_site_sensitivity"):
            found[form] |= {"specificity": self.evaluation.specificity, "positive_class": None}
        return found

    def test_metrics(self, counts: Tensors, classes: Sequence[str]) -> Metrics:
        decided = _mean_figures(self.findings(counts, classes), {}) if self.point.thresholds else {}
        return self.metrics(counts, classes) | decided

    def at_thresholds(self, counts: Tensors, classes: Sequence[str]) -> Metrics:
        return _mean_figures(self.findings(counts, classes), self.point.thresholds)


def _mean_figures(findings: Sequence[Finding], thresholds: dict[int, operating_point.Threshold]) -> Metrics:
    """At these thresholds. A label without one counts as the sites decided it."""
    outcomes = [f.above(thresholds[f.output]) if f.output in thresholds else f.decided() for f in findings]
    by_label = {finding.name: finding.figures(each) for finding, each in zip(findings, outcomes, strict=True)}
    patients, found = max(sum(min(finding.patients) for finding in findings), 1), {}
    for metric in outcomes[0].shares():
        rows = mean_of_defined(np.array([ratio(*each.shares()[metric]) for each in outcomes]))
        entries = {name: each[metric] for name, each in by_label.items()}
        found[metric] = cautioned(rows, patients, _OVER_LABELS) | {"by_class": entries}
    return found


def _prior_shift(balance: str, trained_on: Sequence[TrainingSet]) -> np.ndarray:
    """For each label, its log odds in the training images less those that training gave it."""
    from scipy.special import logit

    found = np.sum([each.class_counts for each in trained_on], axis=0)
    shares = (found + 1) / (sum(each.images for each in trained_on) + 2)
    if balance == "none":
        return np.zeros(len(shares))
    if balance == "prior":
        return logit(shares)
    # Images with any label get half of the weight. Their share is not told, so take labels as independent.
    return logit(shares) - logit(shares / (1 - np.prod(1 - shares)) / 2)


def _answers(split: Split) -> np.ndarray:
    return split.targets_at(np.arange(len(split))).numpy()


def _no_and_yes(risks: np.ndarray) -> np.ndarray:
    return np.c_[1 - risks, risks]
