"""The closed-form head is scikit-learn's ridge regression on the pooled features."""

import json

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge
from torch import nn

import hubs
import silonorm
from silonorm.core.tensors import in_group
from silonorm.data.dataset import ArrayImages, Split
from silonorm.data.simulation import simulate_sites
from silonorm.federation.local import LocalTransport, run_locally
from silonorm.federation.server.run import Run
from silonorm.federation.site.site import Site
from silonorm.methods import probe
from silonorm.study import load_study
from silonorm.study.preflight import check_study
from support import final_model, largest_gap, make_study
from toys import split_of, workbench
from wiretap import Wiretap


class Linear(nn.Module):
    """Its features are the signal itself."""

    def __init__(self, num_classes):
        super().__init__()
        self.head = nn.Linear(6, num_classes)

    def forward(self, signals):
        return self.head(signals.flatten(1))


def probe_study(**keys):
    return make_study(method="probe", rounds=1, model={"arguments": {"width": 2}}, **keys)


def ridge_scores(features, targets, others):
    scale = features.std(0) + 0.1 * features.std(0).mean()
    return Ridge(alpha=features.shape[1]).fit(features / scale, targets).predict(others / scale)


def assert_rising_lines(logits, scores):
    """Each output is scikit-learn's prediction, on another scale."""
    for ours, theirs in zip(logits.T, scores.T, strict=True):
        slope, intercept = np.polyfit(theirs, ours, 1)
        assert slope > 0
        np.testing.assert_allclose(ours, slope * theirs + intercept, atol=1e-3 * np.ptp(ours))


@pytest.mark.parametrize(
    ("partition", "privacy"),
    [
        ({"kind": "labels"}, None),
        ({"kind": "dirichlet", "sizes": [1, 3, 9]}, None),
        ({"kind": "labels"}, {"secure": True}),
    ],
)
def test_any_split_gives_scikit_learns_head_on_the_pooled_features(tmp_path, partition, privacy):
    study = probe_study(
        simulate={"sites": 3, "data": {"limit": 300}, "partition": partition}, privacy=privacy
    )
    summary = run_locally(study, tmp_path)
    network, seen = silonorm.load_model(tmp_path).network, []
    network.classifier.register_forward_pre_hook(
        lambda layer, inputs: seen.append(inputs[0].double().numpy())
    )
    pooled = simulate_sites(study.simulate, study.data_spec(), 0).pooled
    with torch.no_grad():
        _, logits = (network(each.batch(np.arange(len(each)))[0]) for each in (pooled.train, pooled.test))
    assert_rising_lines(logits.numpy(), ridge_scores(seen[0], np.eye(10)[pooled.train.labels], seen[1]))
    assert summary["exchanges"] == 1 and summary["metrics"]["accuracy"]["value"] > 0.5


def test_training_starts_from_a_softer_head_and_from_statistics_that_give_the_features_it_knows(tmp_path):
    simulate = {"sites": 3, "data": {"limit": 150}}
    run_locally(probe_study(simulate=simulate), tmp_path / "alone")
    model = {"arguments": {"width": 2}, "head": "probe", "freeze": "features.1"}
    study = make_study(method="fedavg", rounds=1, model=model, simulate=simulate)
    sent = in_group(Wiretap(study, tmp_path / "start").run().requests("train", "site-1")[1].tensors, "model")
    network, pooled = (
        silonorm.load_model(tmp_path / "alone").network,
        simulate_sites(study.simulate, study.data_spec(), 0).pooled,
    )
    images = pooled.train.batch(np.arange(len(pooled.train)))[0]
    with torch.no_grad():
        sure = network(images)
        assert (network.train()(images) - sure).abs().max() > 1
        # Of ten classes, each one's log odds count nine tenths.
        prior = 0.9 * (torch.tensor(pooled.train.class_counts(10)) / len(images)).logit()
        expected = prior + (sure - prior) / 4
        network.load_state_dict(sent)
        for training in (False, True):
            torch.testing.assert_close(network.train(training)(images), expected, atol=0.005, rtol=0)


def fitted(signals, split, study, classes):
    bench = workbench(study, Linear(classes), split, classes=classes)
    vars(bench.setup)["head"] = frozenset({"head.weight", "head.bias"})
    head = probe.fitted_head(bench.setup, probe.measure(bench), len(split))
    return signals @ head["head.weight"].double().numpy().T + head["head.bias"].numpy()


def two_normal_classes(count, prevalence, seed=0):
    """Their means lie 2 apart along the first axis, so the true log odds are 2·x − 2 + logit(prevalence)."""
    random = np.random.default_rng(seed)
    labels = (random.random(count) < prevalence).astype(np.int64)
    signals = random.normal(size=(count, 6)).astype(np.float32)
    signals[:, 0] += 2 * labels
    return signals, labels


@pytest.mark.parametrize(("balance", "prior"), [("none", np.log(0.1 / 0.9)), ("sampling", 0)])
def test_the_logits_are_the_true_log_odds_of_normal_classes(balance, prior):
    signals, labels = two_normal_classes(200_000, 0.1)
    study = probe_study(local={"batch_size": 20_000, "balance": balance})
    logits = fitted(signals, split_of(signals[:, None], labels), study, 2)
    assert np.abs(logits[:, 1] - logits[:, 0] - (2 * signals[:, 0] - 2 + prior)).mean() < 0.06


def multilabel_logits(signals, targets):
    rows = np.arange(len(signals))
    split = Split(ArrayImages(signals[:, None], 1), rows, 0 * rows, rows, targets=ArrayImages(targets, 1))
    study = probe_study(task="multilabel", local={"batch_size": 20_000})
    return fitted(signals, split, study, targets.shape[1])


def test_several_labels_get_scikit_learns_heads():
    signals, labels = two_normal_classes(60, 0.4)
    targets = np.c_[labels, signals[:, 1] > 0.5].astype(np.float32)
    assert_rising_lines(multilabel_logits(signals, targets), ridge_scores(signals, targets, signals))


def test_unknown_labels_do_not_count_as_absent():
    signals, labels = two_normal_classes(200_000, 0.3)
    targets = np.c_[labels, labels].astype(np.float32)
    targets[::2, 1] = np.nan
    whole, half = multilabel_logits(signals, targets).T
    assert np.abs(whole - half).mean() < 0.06


def test_a_class_that_no_site_holds_is_never_chosen():
    signals, labels = two_normal_classes(200, 0.5)
    logits = fitted(signals, split_of(signals[:, None], labels), probe_study(), 3)
    assert np.isfinite(logits).all() and set(logits.argmax(1)) == {0, 1}


@pytest.mark.parametrize("secure", [True, False])
def test_a_real_site_never_sends_the_same_term_for_an_image_twice(tmp_path, sites, secure):
    """Otherwise two runs on nearly the same data would differ by just the changed images."""
    keys = {"model": {"name": "small_cnn", "arguments": {"width": 4}}, "privacy": {"secure": secure}}
    study = load_study(hubs.write_study(tmp_path / "study.yaml", sites=[*"abc"], method="probe", **keys))

    def run(name, simulated):
        transport = LocalTransport(study, tmp_path / name, sites)
        for site in transport.sites:
            own = {"site_file": sites / f"{site}.yaml", "simulated": simulated}
            transport.sites[site] = Site(study, site, tmp_path / "kits" / name / site / "study", **own)
        assert Run(study, tmp_path / name, transport).run()["metrics"]["auc"]["value"] > 0.7
        return final_model(tmp_path / name)

    assert largest_gap(run("simulated", True), run("simulated again", True)) == 0
    assert largest_gap(run("real", False), run("real again", False)) > 0.01


def test_each_image_has_a_secret_weight_and_is_changed_a_little():
    images = np.random.default_rng(0).random((40, 1, 1, 1)) * np.ones((16, 16)) / 2 + 0.25
    bench = workbench(probe_study(), Linear(2), split_of(images, np.arange(40) % 2))
    drawn = []
    for secret in ("one", "another"):
        bench.draw_by(secret)
        batches, weights = zip(*bench.disguised_batches(), strict=True)
        drawn.append((torch.cat([batch.inputs for batch in batches]).mean((1, 2, 3)), torch.cat(weights)))
    (first, first_weights), (second, second_weights) = drawn
    assert (first != second).all() and (first_weights != second_weights).all()
    assert np.abs(first.numpy() - images.mean((1, 2, 3))).max() < 0.06


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"rounds": 5}, "method probe has one round, and rounds is 5"),
        ({"task": "segmentation", "simulate": {}}, "fits a head for whole images"),
        ({"privacy": {"noise_multiplier": 1}}, "cannot cover method probe"),
        (
            {"method": "lockstep", "model": {"head": "probe"}, "privacy": {"noise_multiplier": 1}},
            "no noise covers",
        ),
    ],
)
def test_what_a_probe_cannot_do_is_refused(tmp_path, keys, cause):
    (tmp_path / "study.yaml").write_text(json.dumps({"method": "probe"} | keys))
    with pytest.raises(silonorm.ConfigError, match=cause):
        load_study(tmp_path / "study.yaml", check=check_study)
