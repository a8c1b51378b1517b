import json
from functools import reduce

import numpy as np
import pytest
import torch
from scipy.stats import binomtest, norm, t
from sklearn import metrics as reference

from silonorm.core.errors import ConfigError, RunError
from silonorm.core.settings import validate
from silonorm.tasks.metrics import EvaluationSettings, estimate, resampled_metrics, summarise
from silonorm.tasks.tally import add_tallies, tally, tally_problem

TWO = ("benign", "malignant")
DEFAULTS = EvaluationSettings()


def from_log_odds(log_odds):
    logits = torch.tensor(np.column_stack([np.zeros(len(log_odds)), log_odds]), dtype=torch.float32)
    return logits.softmax(1).numpy()


def count(log_odds, labels, patients=None, replicates=0, seed=0, **more):
    patients = np.arange(len(labels)) if patients is None else patients
    return tally(
        from_log_odds(log_odds), np.array(labels), patients, replicates=replicates, seed=seed, **more
    )


def values(counts, classes=TWO, settings=DEFAULTS):
    return {name: entry["value"] for name, entry in summarise(counts, classes, settings).items()}


@pytest.mark.parametrize("classes", [2, 3, 10])
def test_added_sites_agree_with_scikit_learn_on_the_pooled_scores(classes):
    rng = np.random.default_rng(classes)
    labels = rng.choice(classes, 3000, p=rng.dirichlet(np.full(classes, 8)))
    scores = torch.tensor(rng.normal(size=(3000, classes)) + 1.5 * np.eye(classes)[labels]).softmax(1).numpy()
    sites = np.array_split(np.argsort(labels + rng.normal(size=3000)), [10, 500, 1700])
    tallies = [tally(scores[rows], labels[rows], rows, replicates=0, seed=0) for rows in sites]
    found = values(reduce(add_tallies, tallies), [f"c{index}" for index in range(classes)])

    scored = [1] if classes == 2 else range(classes)
    curves = [reference.roc_curve(labels == index, scores[:, index]) for index in scored]
    assert found["accuracy"] == pytest.approx(reference.accuracy_score(labels, scores.argmax(1)))
    balanced = reference.balanced_accuracy_score(labels, scores.argmax(1))
    assert found["balanced_accuracy"] == pytest.approx(balanced)
    auc = reference.roc_auc_score(labels, scores[:, 1] if classes == 2 else scores, multi_class="ovr")
    assert found["auc"] == pytest.approx(auc, abs=5e-4)
    sensitivity = np.mean([np.interp(0.1, false, true) for false, true, _ in curves])
    assert found["sensitivity"] == pytest.approx(sensitivity, abs=5e-3)


@pytest.mark.parametrize("classes", [2, 4])
def test_within_site_figures_are_scikit_learns_at_each_site_weighted_by_pairs(classes):
    rng, sites = np.random.default_rng(classes), []
    # With four classes the second site lacks one, and the last holds one class only.
    for size, held in ((900, classes), (300, max(classes - 1, 2)), (500, classes), (50, 1)):
        labels = rng.choice(held, size, p=rng.dirichlet(np.full(held, 3)))
        logits = rng.normal(size=(size, classes)) + 1.2 * np.eye(classes)[labels] + rng.normal(size=classes)
        sites.append((torch.tensor(logits).softmax(1).numpy(), labels))
    total = reduce(
        add_tallies, (tally(*site, np.arange(len(site[1])), replicates=0, seed=0) for site in sites)
    )
    names = [f"c{index}" for index in range(classes)]

    def mean(index, figure):
        held = [(scores[:, index], labels == index) for scores, labels in sites[:3] if index in labels]
        pairs = [own.sum() * (~own).sum() for _, own in held]
        return np.average([figure(own, scores) for scores, own in held], weights=pairs)

    def height(rate):
        return lambda own, scores: np.interp(rate, *reference.roc_curve(own, scores)[:2])

    found = values(total, names)
    auc = np.mean([mean(index, reference.roc_auc_score) for index in range(classes)])
    assert found["within_site_auc"] == pytest.approx(auc, abs=1e-3)
    assert found["auc"] != pytest.approx(auc, abs=5e-3)
    recalls = [reference.recall_score(y, p.argmax(1), labels=np.unique(y), average="macro") for p, y in sites]
    pairs = [(labels[:, None] != labels).sum() for _, labels in sites]
    assert found["within_site_balanced_accuracy"] == pytest.approx(np.average(recalls, weights=pairs))
    for index, specificity in ((0, 0.9), (1, 0.95), (1, 0.875)):
        settings = EvaluationSettings(positive_class=names[index], specificity=specificity)
        found = values(total, names, settings)["within_site_sensitivity"]
        assert found == pytest.approx(mean(index, height(1 - specificity)), abs=0.01)


def test_within_site_auc_by_hand():
    # Of 2 × 1 pairs one is in order, and of 1 × 3 two are, and one is a tie.
    total = add_tallies(count([1, 3, 2], [1, 1, 0]), count([8, 6, 7, 8], [1, 0, 0, 0]))
    assert values(total)["within_site_auc"] == (1 + 2.5) / (2 + 3)


def noise_at_two_sites(skill=0.0, recognition=3.0):
    rng, tallies = np.random.default_rng(0), []
    for side, cancers in ((-1, 100), (1, 700)):
        labels = (np.arange(1000) < cancers).astype(int)
        log_odds = side * recognition + skill * (labels - 0.5) + rng.normal(size=1000)
        tallies.append(count(log_odds, labels, replicates=100))
    return summarise(add_tallies(*tallies), TWO, DEFAULTS)


def test_recognising_the_site_earns_nothing_within_sites():
    summary = noise_at_two_sites()
    for name, chance in (("auc", 0.5), ("balanced_accuracy", 0.5), ("sensitivity", 0.1)):
        low, high = summary[f"within_site_{name}"]["ci95"]
        assert low <= chance <= high < summary[name]["ci95"][0]


@pytest.mark.parametrize("metric", ["auc", "balanced_accuracy", "sensitivity"])
def test_a_model_with_some_skill_is_chosen_over_one_that_recognises_the_site(metric):
    skilled, shortcut = noise_at_two_sites(skill=0.5, recognition=0), noise_at_two_sites()
    assert skilled[metric]["value"] < shortcut[metric]["value"]
    for name in (metric, f"within_site_{metric}"):
        value_of = EvaluationSettings(select_by=name).selection_value
        assert value_of(skilled) > value_of(shortcut)
        assert value_of({name: entry["value"] for name, entry in skilled.items()}) == value_of(skilled)


def test_where_no_site_holds_two_classes_the_pooled_figure_stands_in_with_a_caution():
    summary = summarise(add_tallies(count([-1] * 30, [0] * 30), count([1] * 30, [1] * 30)), TWO, DEFAULTS)
    assert summary["within_site_auc"]["value"] is None
    assert EvaluationSettings(select_by="auc").selection_value(summary) == 1
    for name in ("auc", "within_site_auc", "balanced_accuracy", "sensitivity"):
        assert "No site holds two classes" in summary[name]["caution"]


def test_within_site_cautions_count_only_the_patients_and_ties_that_are_compared():
    labels = np.repeat([0, 1], [200, 3])
    mixed = count(-9 + 1e-5 * labels, labels)
    summary = summarise(add_tallies(mixed, count(np.linspace(1, 5, 200), [1] * 200)), TWO, DEFAULTS)
    assert "caution" not in summary["auc"]
    assert "only 3 patients of class malignant" in summary["within_site_auc"]["caution"]
    assert "100% of pairs count as ties" in summary["within_site_auc"]["caution"]


def test_sums_add_in_any_order():
    rng = np.random.default_rng(0)
    a, b, c, d = (count(rng.normal(size=30), rng.integers(2, size=30), replicates=40) for _ in range(4))
    in_turn, in_halves = reduce(add_tallies, (a, b, c, d)), add_tallies(add_tallies(d, b), add_tallies(c, a))
    assert tally_problem(in_turn, 2, 40) is None
    assert all(torch.equal(in_turn[name], in_halves[name]) for name in in_turn)


@pytest.mark.parametrize(("centre", "spread"), [(0, 25), (30, 4), (-30, 4), (0, 0.15), (-4, 0.3)])
def test_auc_survives_scores_that_saturate_or_crowd(centre, spread):
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=2000)
    log_odds = centre + spread * (rng.normal(size=2000) + labels - 0.5)
    expected = reference.roc_auc_score(labels, log_odds)
    assert values(count(log_odds, labels))["auc"] == pytest.approx(expected, abs=2e-3)


def test_scores_too_close_to_rank_are_flagged():
    labels = np.arange(100) % 2
    auc = summarise(count(3 + 1e-5 * labels, labels), TWO, DEFAULTS)["auc"]
    assert auc["value"] == 0.5
    assert "100% of pairs count as ties" in auc["caution"]


def test_sensitivity_by_hand_for_either_class():
    # Benign scores 1 to 10. One false positive is allowed, so the cut lies just above 9.
    counts = count([*range(1, 11), 0.5, 8.5, 9.5, 12], [0] * 10 + [1] * 4)
    assert values(counts)["sensitivity"] == 2 / 4
    assert values(counts)["auc"] == (0 + 8 + 9 + 10) / 40
    # Calling benign what lies below 8.5 mistakes one malignant case in four, and finds 8 of 10.
    benign = EvaluationSettings(positive_class="benign", specificity=0.75)
    assert values(counts, settings=benign)["sensitivity"] == 8 / 10
    assert values(counts, settings=benign)["auc"] == 27 / 40


@pytest.mark.parametrize(
    ("classes", "positive"),
    [
        (TWO, 1),
        (("Malignant", "benign"), 0),
        (("lesion", "normal"), 0),
        (("0", "1"), 1),
        (("cat", "dog"), 1),
        (("a", "b", "c"), None),
    ],
)
def test_the_default_positive_class(classes, positive):
    assert DEFAULTS.positive_index(classes) == positive


def test_an_unknown_positive_class_is_refused():
    with pytest.raises(ConfigError, match="Did you mean 'malignant'"):
        EvaluationSettings(positive_class="malign").positive_index(TWO)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"select_by": "val_auc"}, "unknown metric 'val_auc'"),
        ({"replicates": 10**9}, "5000"),
        ({"replicates": 5}, "too few"),
        ({"specificity": 90}, "less than 1"),
    ],
)
def test_bad_settings_are_refused(content, message):
    with pytest.raises(ConfigError, match=message):
        validate(EvaluationSettings, content, None, "study.yaml")


def test_a_site_without_positives_has_no_auc_and_still_counts_in_the_pool():
    negatives = count([-1, 2, -3], [0, 0, 0], replicates=50)
    summary = summarise(negatives, TWO, DEFAULTS)
    for name in ("auc", "sensitivity", "balanced_accuracy"):
        assert (summary[name]["value"], summary[name]["ci95"]) == (None, None)
        assert summary[name]["caution"] == "Undefined: every image is of class benign."
    assert summary["accuracy"]["value"] == 2 / 3
    assert values(add_tallies(negatives, count([1], [1], replicates=50)))["auc"] == 2 / 3


def test_two_positive_patients_bring_counts_and_a_caution():
    labels, patients = [0] * 40 + [1] * 12, np.array([*range(40), *[40, 41] * 6])
    counts = count(np.random.default_rng(0).normal(size=52), labels, patients, replicates=200)
    summary = summarise(counts, TWO, DEFAULTS)
    assert summary["auc"]["counts"] == {"benign": 40, "malignant": 2}
    assert "only 2 patients of class malignant" in summary["auc"]["caution"]
    assert summary["auc"]["ci95"][0] < summary["auc"]["value"] < summary["auc"]["ci95"][1]
    assert "caution" not in summary["accuracy"]


@pytest.mark.parametrize("classes", [TWO, ("a", "b", "c")])
def test_no_images_at_all(classes):
    empty = tally(np.zeros((0, len(classes))), np.zeros(0), np.zeros(0), replicates=50, seed=0)
    assert tally_problem(empty, len(classes), 50) is None
    summary = summarise(add_tallies(empty, empty), classes, DEFAULTS)
    assert all(entry["value"] is None for entry in summary.values())
    json.dumps(summary, allow_nan=False)


def test_a_perfect_score_keeps_its_doubt():
    summary = summarise(count([-1, 1] * 30, [0, 1] * 30, replicates=50), TWO, DEFAULTS)
    for name, patients in (("accuracy", 60), ("sensitivity", 30)):
        exact = binomtest(patients, patients, alternative="greater").proportion_ci()
        assert summary[name]["ci95"] == pytest.approx(list(exact))
    assert summary["auc"]["ci95"] == pytest.approx([(1 + exact.low) / 2, 1])


def test_the_interval_of_a_plain_share_is_wilsons():
    resamples = np.random.default_rng(0).binomial(40, 0.85, 20_000) / 40
    level = 2 * norm.cdf(t.ppf(0.975, 39)) - 1
    expected = binomtest(34, 40).proportion_ci(level, method="wilson")
    assert estimate(np.r_[0.85, resamples], [40])["ci95"] == pytest.approx(list(expected), abs=2e-3)


def test_the_interval_of_an_auc_holds_with_twelve_cancers():
    rng, labels, covered = np.random.default_rng(0), np.repeat([1, 0], [12, 100]), []
    for trial in range(200):
        counts = count(1.8 * labels + rng.normal(size=112), labels, replicates=60, seed=trial)
        auc = summarise(counts, TWO, DEFAULTS)["auc"]
        covered.append(auc["ci95"][0] <= norm.cdf(1.8 / np.sqrt(2)) <= auc["ci95"][1])
    assert 0.93 <= np.mean(covered) <= 0.99
    assert "only 12 patients" in auc["caution"]


def test_many_sites_of_two_patients_give_the_interval_of_one_large_site():
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=(90, 2))
    sites = [count(2 * y - 1 + rng.normal(size=2), y, replicates=500, seed=at) for at, y in enumerate(labels)]
    summary = summarise(reduce(add_tallies, sites), TWO, DEFAULTS)
    expected = binomtest(round(180 * summary["accuracy"]["value"]), 180).proportion_ci(method="wilson")
    assert summary["accuracy"]["ci95"] == pytest.approx(list(expected), abs=0.007)
    assert "too wide" in summary["within_site_auc"]["caution"]
    assert "flatters" in summary["within_site_sensitivity"]["caution"]


def test_only_simulated_patients_keep_their_draws_at_another_site():
    rng = np.random.default_rng(0)
    labels, log_odds = rng.integers(2, size=60), rng.normal(size=60)

    def dealt(simulated):
        deal = np.split(rng.permutation(60), [25])
        sites = (count(log_odds[own], labels[own], own, replicates=40, simulated=simulated) for own in deal)
        return reduce(add_tallies, sites)["scores"]

    assert torch.equal(dealt(True), dealt(True))
    assert not torch.equal(dealt(False), dealt(False))


def test_scores_that_are_not_finite_are_refused():
    with pytest.raises(RunError, match="not finite"):
        count([np.nan], [0])


def test_resamples_pair_across_models_and_change_with_the_seed():
    rng = np.random.default_rng(0)
    labels, log_odds = rng.integers(2, size=200), rng.normal(size=200)

    def accuracies(scores, seed):
        return resampled_metrics(count(scores, labels, replicates=50, seed=seed), TWO, DEFAULTS)["accuracy"]

    # One model is right exactly where the other is wrong.
    assert accuracies(log_odds, 1) + accuracies(-log_odds, 1) == pytest.approx(np.ones(51))
    assert accuracies(log_odds, 1) + accuracies(-log_odds, 2) != pytest.approx(np.ones(51))


def test_counts_do_not_overflow_their_narrow_type():
    site = count(np.ones(200), [1] * 200)
    assert site["confusion"].dtype == torch.uint8
    assert summarise(add_tallies(site, site), TWO, DEFAULTS)["accuracy"]["images"] == 400


def test_intervals_cover_the_truth_only_if_patients_are_resampled():
    # Score = ±0.5 by class + the patient's part + the image's part, with variance 0.81 + 0.19 = 1.
    truth = {
        "accuracy": norm.cdf(0.5),
        "balanced_accuracy": norm.cdf(0.5),
        "auc": norm.cdf(1 / np.sqrt(2)),
        "sensitivity": norm.cdf(1 - norm.ppf(0.9)),
        "within_site_auc": norm.cdf(1 / np.sqrt(2)),
    }
    rng, trials = np.random.default_rng(0), 200
    covered = {"patients": [], "images": []}
    for trial in range(trials):
        sites = {"patients": [], "images": []}
        for size, prevalence in ((60, 0.3), (90, 0.6)):
            patients = np.repeat(np.arange(size), 4)
            labels = (rng.random(size) < prevalence).astype(int)[patients]
            scores = labels - 0.5 + rng.normal(0, 0.9, size)[patients] + rng.normal(0, 0.19**0.5, 4 * size)
            sites["patients"].append(count(scores, labels, patients, replicates=60, seed=trial))
            if trial < 30:
                sites["images"].append(count(scores, labels, replicates=60, seed=trial))
        for unit in (unit for unit in sites if sites[unit]):
            found = summarise(add_tallies(*sites[unit]), TWO, DEFAULTS)
            intervals = [(*found[name]["ci95"], value) for name, value in truth.items()]
            covered[unit].append([low <= value <= high for low, high, value in intervals])
    # Three standard errors of a share of 200 trials are 0.046.
    assert np.mean(covered["patients"], axis=0) == pytest.approx([0.95] * 5, abs=0.046)
    assert np.mean(covered["images"]) < 0.85


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("extra", lambda _: torch.zeros(1), "exactly"),
        ("scores", lambda tensor: tensor.float(), "not counts"),
        ("confusion", lambda tensor: -tensor.long(), "not counts"),
        ("confusion", lambda tensor: tensor.long() << 50, "not counts"),
        ("confusion", lambda tensor: tensor[1:], "shape"),
        ("confusion_cells", lambda tensor: tensor[0], "shape"),
        ("confusion_cells", lambda tensor: tensor + 3, "out of range"),
        ("score_cells", lambda tensor: tensor.flip(0), "out of order"),
        ("scores", lambda tensor: tensor + 1, "different numbers"),
        ("patients", lambda tensor: tensor[1:], "shape"),
        ("patients", lambda tensor: tensor * 0, "disagree"),
        ("patients", lambda tensor: tensor + torch.tensor([0, 0, 9]), "disagree"),
        ("within", lambda tensor: tensor[1:], "shape"),
        ("within", lambda tensor: tensor + torch.arange(tensor.shape[2]), "disagree"),
        ("within_patients", lambda tensor: tensor * 0, "disagree"),
    ],
)
def test_a_malformed_tally_is_recognised(name, damage, message):
    counts = count([-2, 1, 3, -1], [0, 0, 1, 1], replicates=40)
    counts = add_tallies(counts, counts) if name.startswith("within") else counts
    assert tally_problem(counts, 2, 40) is None
    assert message in tally_problem(counts | {name: damage(counts.get(name))}, 2, 40)
