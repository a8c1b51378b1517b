"""How often the 95% intervals hold the truth in simulated studies, and how far binning moves the AUC."""

from collections.abc import Callable, Iterable
from functools import reduce

import numpy as np
import torch
from benchmarks import runner
from benchmarks.runner import Bench, Keys, Rows
from scipy.special import logit
from scipy.stats import norm
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, brier_score_loss, roc_auc_score

from silonorm.results.comparison import paired_difference
from silonorm.tasks.classification import Classification
from silonorm.tasks.metrics import ALL_METRICS, EvaluationSettings, pooled_form, resampled_metrics, summarise
from silonorm.tasks.operating_point import OperatingPoint
from silonorm.tasks.tally import add_tallies, tally

TRIALS = 1000
CLASSES = ("benign", "malignant")
# Fewer resamples than a study's 500, to keep each part to a few minutes.
SETTINGS = EvaluationSettings(replicates=100)
# Draws the labels of each site's patients.
Sites = Callable[[np.random.Generator], Iterable[np.ndarray]]


def coverage(bench: Bench) -> Rows:
    def row(sites: Sites, trials: int = TRIALS, **keys: float) -> Keys:
        return covered_at(sites, bench.sized(trials, 1), **keys)

    rows = {f"{2 * size} patients": row(drawn(2, size), images=4) for size in (300, 75, 20, 5)}
    rows["150 patients, no patient column"] = row(drawn(2, 75), images=4, by_patient=False)
    for cancers, gap in ((12, 1), (12, 1.8), (12, 2.6), (24, 1.8), (24, 2.6), (60, 1.8)):
        site = np.repeat([1, 0], [cancers // 2, 300])
        name = f"{cancers} cancers, AUC {norm.cdf(gap / np.sqrt(2)):.2f}"
        rows[name] = row(lambda _, site=site: [site, site], gap=gap)
    for count, size, trials in ((90, 2, 500), (30, 10, 2000), (20, 30, 500), (10, 200, 500)):
        rows[f"{count} sites of {size}"] = row(drawn(count, size), trials, gap=2)
    return rows


def drawn(count: int, patients: int) -> Sites:
    """Sites with 30% and 60% cancers, in turn."""
    return lambda rng: [(rng.random(patients) < (0.3, 0.6)[site % 2]).astype(int) for site in range(count)]


def covered_at(sites: Sites, trials: int, gap: float = 1, images: int = 1, by_patient: bool = True) -> Keys:
    """A score is ±gap/2 by class, plus the patient's part and the image's, whose variances add up to 1."""
    truth = {
        "accuracy": norm.cdf(gap / 2),
        "balanced_accuracy": norm.cdf(gap / 2),
        "auc": norm.cdf(gap / np.sqrt(2)),
        "sensitivity": norm.cdf(gap - norm.ppf(SETTINGS.specificity)),
    }
    rng, found = np.random.default_rng(0), []
    for _ in range(trials):
        tallies = []
        for labels in sites(rng):
            patients = np.repeat(np.arange(len(labels)), images)
            scores = two_classes(gap * (labels[patients] - 0.5) + noise(rng, patients))
            units = patients if by_patient else np.arange(len(patients))
            seed = int(rng.integers(1 << 62))
            tallies.append(tally(scores, labels[patients], units, replicates=SETTINGS.replicates, seed=seed))
        found.append(summarise(reduce(add_tallies, tallies), CLASSES, SETTINGS))
    return {name: held([each[name] for each in found], truth[pooled_form(name)]) for name in ALL_METRICS}


def differences(bench: Bench) -> Rows:
    """Two equally good methods over five seeds, each of which deals 300 patients to two sites anew."""
    rows = {}
    for cancers in (150, 24):
        rng, labels, found = np.random.default_rng(0), np.repeat([1, 0], [cancers, 300 - cancers]), []
        for trial in range(bench.sized(TRIALS // 2, 2)):
            # What a method makes of a patient is partly the same under every seed.
            lasting = labels + rng.normal(size=300) + 0.2 * rng.normal(size=(2, 300))
            deals = [np.split(rng.permutation(300), 2) for _ in range(5)]
            pairs = [
                [resamples(own + 0.5 * rng.normal(size=300), labels, deal, trial) for own in lasting]
                for deal in deals
            ]
            found.append([paired_difference(pairs, name) for name in ALL_METRICS])
        rows[f"{cancers} cancers"] = row = {}
        for name, entries in zip(ALL_METRICS, zip(*found, strict=True), strict=True):
            right_width = 2 * norm.ppf(0.975) * np.std([entry["value"] for entry in entries])
            width = np.mean([np.ptp(entry["ci95"]) for entry in entries]) / right_width
            row[name] = {"value": held(entries, 0)["value"], "relative_width": round(width, 2)}
    return rows


def resamples(log_odds: np.ndarray, labels: np.ndarray, deal: list[np.ndarray], seed: int) -> Keys:
    scores, keys = two_classes(log_odds - 0.5), {"replicates": SETTINGS.replicates, "simulated": True}
    counts = reduce(add_tallies, (tally(scores[own], labels[own], own, seed=seed, **keys) for own in deal))
    return resampled_metrics(counts, CLASSES, SETTINGS) | {"images": counts["confusion"].sum(dim=1).numpy()}


def binning(bench: Bench) -> Rows:
    """The AUC from the counts of 10,000 images, less scikit-learn's from their scores."""
    rows, images = {}, bench.sized(10_000, 200)
    for classes, spread in ((classes, spread) for classes in (2, 10) for spread in (0.1, 1, 20)):
        rng = np.random.default_rng(0)
        labels = rng.integers(classes, size=images)
        logits = spread * (rng.normal(size=(images, classes)) + 1.5 * np.eye(classes)[labels])
        counts = tally(softmax(logits), labels, np.arange(images), replicates=bench.sized(500, 2), seed=0)
        found = summarise(counts, [str(index) for index in range(classes)], SETTINGS)["auc"]["value"]
        log_odds = [logits[:, k] - np.logaddexp.reduce(np.delete(logits, k, 1), 1) for k in range(classes)]
        exact = np.mean([roc_auc_score(labels == k, log_odds[k]) for k in range(classes)])
        rows[f"{classes} classes, logits' SD {spread}"] = {
            "auc_error": round(found - exact, 5),
            "kilobytes": round(sum(tensor.nbytes for tensor in counts.values()) / 1000),
        }
    return rows


def at_threshold(bench: Bench) -> Rows:
    """Coverage of the figures that only the test has, and the largest error that the bins add to each.

    The truth is scikit-learn's figure for a million patients.
    """
    rows, task = {}, Classification(SETTINGS)
    for count, share in ((600, 0.4), (100, 0.4), (1500, 0.04), (600, 0.04), (300, 0.04)):
        rng, found, errors = np.random.default_rng(0), [], []
        scores, labels, patients = screened(rng, bench.sized(1_000_000, 1000), share)
        everyone = tally(scores, labels, patients, replicates=0, seed=0)
        threshold = task.findings(everyone, CLASSES)[0].threshold(SETTINGS)
        operating = task.at(OperatingPoint(thresholds={1: threshold}))
        truth = exact_figures(scores, labels, threshold.probability)
        for trial in range(bench.sized(TRIALS, 1)):
            scores, labels, patients = screened(rng, count, share)
            keys = {"replicates": SETTINGS.replicates, "verdicts": threshold.recalls(scores, 1).astype(int)}
            counts = tally(scores, labels, patients, seed=trial, **keys)
            found.append(operating.test_metrics(counts, CLASSES) | task.calibration(counts, CLASSES))
            own = exact_figures(scores, labels, threshold.probability)
            errors.append([abs((found[-1][name]["value"] or np.nan) - value) for name, value in own.items()])
        rows[f"{count:,} patients, {share:.0%} cancers"] = {
            name: held([each[name] for each in found], truth[name]) | {"largest_error": round(error, 4)}
            for name, error in zip(truth, np.nanmax(errors, axis=0), strict=True)
        }
    return rows


def screened(rng: np.random.Generator, count: int, share: float) -> tuple[np.ndarray, ...]:
    """The scores, labels and patients of two cases for each patient."""
    patients = np.repeat(np.arange(count), 2)
    labels = (rng.random(count) < share)[patients].astype(int)
    return two_classes(1.5 * (1.8 * (labels - 0.5) + noise(rng, patients)) + logit(share)), labels, patients


def exact_figures(scores: np.ndarray, labels: np.ndarray, threshold: float) -> dict[str, float]:
    risks = scores[:, 1].astype(float)
    recalled = risks >= threshold
    return {
        "average_precision": average_precision_score(labels, risks),
        "brier": brier_score_loss(labels, risks),
        "threshold_sensitivity": recalled[labels == 1].mean(),
        "threshold_specificity": 1 - recalled[labels == 0].mean(),
        "threshold_ppv": labels[recalled].mean(),
        "threshold_recall_rate": recalled.mean(),
        "slope": LogisticRegression(C=np.inf, tol=1e-8).fit(logit(risks)[:, None], labels).coef_[0, 0],
        "observed_over_expected": labels.sum() / risks.sum(),
    }


def held(entries: Iterable[Keys], truth: float) -> Keys:
    """The percentage of intervals that hold the truth, and whether over nine in ten came with a caution."""
    hits = [bool(entry["ci95"]) and entry["ci95"][0] <= truth <= entry["ci95"][1] for entry in entries]
    cautioned = np.mean(["caution" in entry for entry in entries]) > 0.9
    return {"value": round(100 * np.mean(hits), 1), "caution": bool(cautioned)}


def noise(rng: np.random.Generator, patients: np.ndarray) -> np.ndarray:
    return rng.normal(0, 0.9, patients[-1] + 1)[patients] + rng.normal(0, 0.19**0.5, len(patients))


def two_classes(log_odds: np.ndarray) -> np.ndarray:
    return softmax(np.outer(log_odds, [0, 1]))


def softmax(logits: np.ndarray) -> np.ndarray:
    return torch.tensor(logits, dtype=torch.float32).softmax(1).numpy()


if __name__ == "__main__":
    parts = (coverage, differences, binning, at_threshold)
    runner.main(__file__, __doc__, {part.__name__: part for part in parts})
