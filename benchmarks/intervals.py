"""How often the 95% intervals hold the truth, and how far binning moves the AUC.

python benchmarks/intervals.py
"""

from functools import reduce

import numpy as np
import torch
from scipy.stats import norm
from sklearn.metrics import roc_auc_score

from silonorm.tasks.metrics import summarise
from silonorm.tasks.settings import EvaluationSettings
from silonorm.tasks.tally import add_tallies, tally

TRIALS = 1000
IMAGES_PER_PATIENT = 4
SETTINGS = EvaluationSettings()
# A score is ±0.5 by class, plus the patient's part and the image's part, whose variances add up to 1.
TRUTH = {
    "accuracy": norm.cdf(0.5),
    "balanced_accuracy": norm.cdf(0.5),
    "auc": norm.cdf(1 / np.sqrt(2)),
    "sensitivity": norm.cdf(1 - norm.ppf(SETTINGS.specificity)),
}


def softmax(logits: np.ndarray) -> np.ndarray:
    return torch.tensor(logits, dtype=torch.float32).softmax(1).numpy()


def coverage(patients_per_site: int, by_patient: bool) -> np.ndarray:
    rng = np.random.default_rng(0)
    patients = np.repeat(np.arange(patients_per_site), IMAGES_PER_PATIENT)
    units = patients if by_patient else np.arange(len(patients))
    covered = []
    for trial in range(TRIALS):
        sites = []
        for prevalence in (0.3, 0.6):
            labels = (rng.random(patients_per_site) < prevalence).astype(int)[patients]
            noise = rng.normal(0, 0.9, patients_per_site)[patients] + rng.normal(0, 0.19**0.5, len(patients))
            probabilities = softmax(np.outer(labels - 0.5 + noise, [0, 1]))
            sites.append(tally(probabilities, labels, units, replicates=SETTINGS.replicates, seed=trial))
        summary = summarise(reduce(add_tallies, sites), ("benign", "malignant"), SETTINGS)
        bounds = [(summary[name]["ci95"] or (np.nan, np.nan), truth) for name, truth in TRUTH.items()]
        covered.append([low <= truth <= high for (low, high), truth in bounds])
    return np.mean(covered, axis=0)


def binning(classes: int, spread: float) -> tuple[float, int]:
    """The AUC's error on 10,000 images, and the bytes of their counts."""
    rng = np.random.default_rng(0)
    labels = rng.integers(classes, size=10_000)
    logits = spread * (rng.normal(size=(len(labels), classes)) + 1.5 * np.eye(classes)[labels])
    counts = tally(softmax(logits), labels, np.arange(len(labels)), replicates=SETTINGS.replicates, seed=0)
    found = summarise(counts, [str(index) for index in range(classes)], SETTINGS)["auc"]["value"]
    log_odds = [logits[:, k] - np.logaddexp.reduce(np.delete(logits, k, 1), 1) for k in range(classes)]
    exact = np.mean([roc_auc_score(labels == k, log_odds[k]) for k in range(classes)])
    return found - exact, sum(tensor.nbytes for tensor in counts.values())


if __name__ == "__main__":
    print(f"Coverage in {TRIALS} trials of two sites: {', '.join(TRUTH)}")
    for size, by_patient in ((75, True), (20, True), (5, True), (75, False)):
        unit = "patients" if by_patient else "images"
        print(f"  {2 * size} patients, resampling {unit}: {np.round(100 * coverage(size, by_patient), 1)}")
    print("AUC from the counts, less scikit-learn's from the scores")
    for classes in (2, 10):
        for spread in (0.1, 1, 20):
            error, size = binning(classes, spread)
            print(f"  {classes} classes, logits of SD {spread}: {error:+.5f}, in {size / 1000:.0f} kB")
