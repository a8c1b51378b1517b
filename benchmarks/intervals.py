"""How often the 95% intervals hold the truth, and how far binning moves the AUC.

python benchmarks/intervals.py {patients,rare,sites,seeds,binning,paper}
"""

import argparse
from collections.abc import Callable, Iterable
from functools import reduce

import numpy as np
import torch
from scipy.special import logit
from scipy.stats import norm
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, brier_score_loss, roc_auc_score

from silonorm.reports.comparison import paired_difference
from silonorm.tasks.classification import Classification
from silonorm.tasks.metrics import resampled_metrics, summarise
from silonorm.tasks.operating_point import OperatingPoint
from silonorm.tasks.settings import ALL_METRICS, EvaluationSettings, pooled_form
from silonorm.tasks.tally import add_tallies, tally

TRIALS = 1000
CLASSES = ("benign", "malignant")
# Fewer resamples than a study's 500, to keep each table to a few minutes.
SETTINGS = EvaluationSettings(replicates=100)
# The labels of each site's patients.
Sites = Callable[[np.random.Generator], Iterable[np.ndarray]]


def softmax(logits: np.ndarray) -> np.ndarray:
    return torch.tensor(logits, dtype=torch.float32).softmax(1).numpy()


def coverage(
    title: str, sites: Sites, gap: float = 1, images: int = 1, by_patient: bool = True, trials: int = TRIALS
) -> None:
    """A score is ±gap/2 by class, plus the patient's part and the image's, whose variances add up to 1."""
    truth = {
        "accuracy": norm.cdf(gap / 2),
        "balanced_accuracy": norm.cdf(gap / 2),
        "auc": norm.cdf(gap / np.sqrt(2)),
        "sensitivity": norm.cdf(gap - norm.ppf(SETTINGS.specificity)),
    }
    rng, covered, cautioned = np.random.default_rng(0), [], []
    for _ in range(trials):
        tallies = []
        for labels in sites(rng):
            patients = np.repeat(np.arange(len(labels)), images)
            noise = rng.normal(0, 0.9, len(labels))[patients] + rng.normal(0, 0.19**0.5, len(patients))
            scores = softmax(np.outer(gap * (labels[patients] - 0.5) + noise, [0, 1]))
            units = patients if by_patient else np.arange(len(patients))
            seed = int(rng.integers(1 << 62))
            tallies.append(tally(scores, labels[patients], units, replicates=SETTINGS.replicates, seed=seed))
        summary = summarise(reduce(add_tallies, tallies), CLASSES, SETTINGS)
        covered.append([holds(summary[name], truth[pooled_form(name)]) for name in ALL_METRICS])
        cautioned.append(["caution" in summary[name] for name in ALL_METRICS])
    print_coverage(title, covered, cautioned)


def print_coverage(title: str, covered: list[list[bool]], cautioned: list[list[bool]]) -> None:
    shares = zip(np.mean(covered, axis=0), np.mean(cautioned, axis=0), strict=True)
    print(
        f"| {title} |",
        *(f"{100 * held:.1f}{' †' if warned > 0.9 else ''} |" for held, warned in shares),
        flush=True,
    )


def holds(entry: dict, truth: float) -> bool:
    return bool(entry["ci95"]) and entry["ci95"][0] <= truth <= entry["ci95"][1]


def drawn(count: int, patients: int) -> Sites:
    """Sites with 30% and 60% cancers, in turn."""
    return lambda rng: [(rng.random(patients) < (0.3, 0.6)[site % 2]).astype(int) for site in range(count)]


def patients() -> None:
    for size in (300, 75, 20, 5):
        coverage(f"{2 * size} patients", drawn(2, size), images=4)
    coverage("150 patients, with no patient column", drawn(2, 75), images=4, by_patient=False)


def rare() -> None:
    for cancers, gap in ((12, 1), (12, 1.8), (12, 2.6), (24, 1.8), (24, 2.6), (60, 1.8)):
        labels = np.repeat([1, 0], [cancers // 2, 300])
        coverage(
            f"{cancers} cancers, AUC {norm.cdf(gap / np.sqrt(2)):.2f}", lambda _, site=labels: [site] * 2, gap
        )


def sites() -> None:
    for count, size, trials in ((90, 2, 500), (30, 10, 2000), (20, 30, 500), (10, 200, 500)):
        coverage(f"{count} sites of {size}", drawn(count, size), gap=2, trials=trials)


def seeds() -> None:
    """Two equally good methods over five seeds, each of which deals the same patients to two sites anew."""
    for cancers in (150, 24):
        rng, labels, found = np.random.default_rng(0), np.repeat([1, 0], [cancers, 300 - cancers]), []
        for trial in range(TRIALS // 2):
            # What a method makes of a patient is partly the same under every seed.
            lasting = labels + rng.normal(size=300) + 0.2 * rng.normal(size=(2, 300))
            deals = [np.split(rng.permutation(300), 2) for _ in range(5)]
            pairs = [
                [run(own + 0.5 * rng.normal(size=300), labels, deal, trial) for own in lasting]
                for deal in deals
            ]
            found.append([paired_difference(pairs, name) for name in ALL_METRICS])
        cells = []
        for entries in zip(*found, strict=True):
            right = 2 * norm.ppf(0.975) * np.std([entry["value"] for entry in entries])
            width = np.mean([np.ptp(entry["ci95"]) for entry in entries]) / right
            cells.append(f"{100 * np.mean([holds(entry, 0) for entry in entries]):.1f} ({width:.2f}) |")
        print(f"| {cancers} cancers |", *cells, flush=True)


def run(log_odds: np.ndarray, labels: np.ndarray, deal: list[np.ndarray], seed: int) -> dict[str, np.ndarray]:
    scores = softmax(np.outer(log_odds - 0.5, [0, 1]))
    counts = reduce(
        add_tallies,
        (
            tally(scores[own], labels[own], own, replicates=SETTINGS.replicates, seed=seed, simulated=True)
            for own in deal
        ),
    )
    return resampled_metrics(counts, CLASSES, SETTINGS) | {"images": counts["confusion"].sum(dim=1).numpy()}


def binning_error(classes: int, spread: float) -> tuple[float, int]:
    """The AUC's error on 10,000 images, and the bytes of their counts."""
    rng = np.random.default_rng(0)
    labels = rng.integers(classes, size=10_000)
    logits = spread * (rng.normal(size=(len(labels), classes)) + 1.5 * np.eye(classes)[labels])
    counts = tally(softmax(logits), labels, np.arange(len(labels)), replicates=500, seed=0)
    found = summarise(counts, [str(index) for index in range(classes)], SETTINGS)["auc"]["value"]
    log_odds = [logits[:, k] - np.logaddexp.reduce(np.delete(logits, k, 1), 1) for k in range(classes)]
    exact = np.mean([roc_auc_score(labels == k, log_odds[k]) for k in range(classes)])
    return found - exact, sum(tensor.nbytes for tensor in counts.values())


def binning() -> None:
    for spread in (0.1, 1, 20):
        results = (binning_error(classes, spread) for classes in (2, 10))
        print(f"| {spread} |", *(f"{error:+.5f}, {size / 1000:.0f} kB |" for error, size in results))


def paper() -> None:
    """Coverage of the figures that only the test has, and the largest error that the bins add to each.

    A patient has two cases. The truth is scikit-learn's figure for a million patients.
    """
    task = Classification(SETTINGS)

    def draw(rng: np.random.Generator, count: int, share: float) -> tuple[np.ndarray, ...]:
        patients = np.repeat(np.arange(count), 2)
        labels = (rng.random(count) < share)[patients].astype(int)
        noise = rng.normal(0, 0.9, count)[patients] + rng.normal(0, 0.19**0.5, 2 * count)
        return (
            softmax(np.outer(1.5 * (1.8 * (labels - 0.5) + noise) + logit(share), [0, 1])),
            labels,
            patients,
        )

    def exact(scores: np.ndarray, labels: np.ndarray, threshold: float) -> dict[str, float]:
        recalled = scores >= threshold
        return {
            "average_precision": average_precision_score(labels, scores),
            "brier": brier_score_loss(labels, scores),
            "threshold_sensitivity": recalled[labels == 1].mean(),
            "threshold_specificity": 1 - recalled[labels == 0].mean(),
            "threshold_ppv": labels[recalled].mean(),
            "threshold_recall_rate": recalled.mean(),
            "slope": LogisticRegression(C=np.inf, tol=1e-8).fit(logit(scores)[:, None], labels).coef_[0, 0],
            "observed_over_expected": labels.sum() / scores.sum(),
        }

    for count, share in ((600, 0.4), (100, 0.4), (1500, 0.04), (600, 0.04), (300, 0.04)):
        rng, covered, cautioned, errors = np.random.default_rng(0), [], [], []
        scores, labels, patients = draw(rng, 1_000_000, share)
        everyone = tally(scores, labels, patients, replicates=0, seed=0)
        threshold = task.findings(everyone, CLASSES)[0].threshold(SETTINGS)
        at_threshold = task.at(OperatingPoint(thresholds={1: threshold}))
        truth = exact(scores[:, 1].astype(float), labels, threshold.probability)
        for trial in range(TRIALS):
            scores, labels, patients = draw(rng, count, share)
            verdicts = threshold.recalls(scores, 1).astype(int)
            counts = tally(
                scores, labels, patients, replicates=SETTINGS.replicates, seed=trial, verdicts=verdicts
            )
            found = at_threshold.test_metrics(counts, CLASSES) | task.calibration(counts, CLASSES)
            covered.append([holds(found[name], value) for name, value in truth.items()])
            cautioned.append(["caution" in found[name] for name in truth])
            own = exact(scores[:, 1].astype(float), labels, threshold.probability)
            errors.append([abs((found[name]["value"] or np.nan) - value) for name, value in own.items()])
        print_coverage(f"{count:,} patients, {share:.0%} cancers", covered, cautioned)
        print("| … largest error |", *(f"{error:.4f} |" for error in np.nanmax(errors, axis=0)), flush=True)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (patients, rare, sites, seeds, binning, paper)}
    parser = argparse.ArgumentParser(description="Prints the rows of a table in docs/results/intervals.md.")
    parser.add_argument("table", choices=parts)
    parts[parser.parse_args().table]()
