"""Cross-validation by patient."""

import csv
import json
import shutil
from collections import Counter

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

import hubs
import silonorm
from silonorm.federation.server import phases
from support import final_model, largest_gap

MODEL = {"name": "small_cnn", "arguments": {"width": 4}}
EVALUATION = {"folds": 3, "replicates": 40, "subgroups": ["age"]}
PROBE = {"sites": [*"abc"], "model": MODEL, "method": "probe", "evaluation": EVALUATION}


@pytest.fixture(scope="module")
def weak(tmp_path_factory):
    hubs.hospitals(folder := tmp_path_factory.mktemp("weak"), patients=(40, 30, 30, 20), signal=25)
    return folder


@pytest.fixture(scope="module")
def crossed(tmp_path_factory, weak):
    folder = tmp_path_factory.mktemp("folds")
    return folder / "run", hubs.run(folder, weak, test_sites=["d"], **PROBE)


def scores(folder, site, fold):
    with (folder / f"sites/{site}.fold-{fold}/scores.csv").open() as file:
        return list(csv.DictReader(file))


def auc(rows):
    return roc_auc_score(
        [row["label"] == "malignant" for row in rows], [float(row["p_malignant"]) for row in rows]
    )


def test_every_patient_is_tested_once_and_never_trains_that_fold(crossed):
    tested = Counter()
    for fold in (1, 2, 3):
        rows = scores(crossed[0], "a", fold)
        splits = {(row["patient"], row["split"]) for row in rows}
        assert len(splits) == 40 and {split for _, split in splits} == {"train", "validation", "test"}
        tested.update(patient for patient, split in splits if split == "test")
        by_class = Counter(row["label"] for row in rows if row["split"] == "test")
        assert by_class["benign"] == by_class["malignant"]
    assert len(tested) == 40 and set(tested.values()) == {1}


def test_the_figures_are_scikit_learns_on_the_folds_own_scores(crossed):
    folder, summary = crossed
    tested = [
        r for site in "abc" for fold in (1, 2, 3) for r in scores(folder, site, fold) if r["split"] == "test"
    ]
    assert 0.6 < auc(tested) < 0.99
    assert summary["metrics"]["auc"]["value"] == pytest.approx(auc(tested), abs=2e-3)
    older = [row for row in tested if row["subgroup_age"].startswith("50")]
    by_age = summary["subgroups"]["age"][older[0]["subgroup_age"]]
    assert by_age["auc"]["value"] == pytest.approx(auc(older), abs=2e-3)
    assert summary["sites"]["a"]["patients"]["test"] == 40 and len(summary["folds"]) == 3
    assert "3-fold cross-validation by patient" in (folder / "report.html").read_text()


def test_an_external_site_counts_once(crossed):
    folder, summary = crossed
    assert summary["sites"]["d"]["sizes"]["test"] == 40
    assert summary["external"]["metrics"]["auc"]["value"] == pytest.approx(
        auc(scores(folder, "d", 1)), abs=0.01
    )


def test_the_joint_model_is_the_mean_of_the_folds_calibrated_log_odds(crossed, weak, tmp_path):
    images = torch.rand(5, 1, 16, 16) / 4 + 0.3
    folds = [silonorm.load_model(crossed[0] / f"fold-{fold}") for fold in (1, 2, 3)]
    expected = torch.stack([each.probabilities(images)[:, 1].logit() for each in folds]).mean(0)
    joint = silonorm.load_model(crossed[0])
    np.testing.assert_allclose(joint.probabilities(images)[:, 1].logit(), expected, atol=1e-3)
    assert joint.description.threshold in [each.description.threshold for each in folds]
    assert silonorm.evaluate(crossed[0], weak / "d.yaml", out=tmp_path / "d")["metrics"]["auc"]["value"] > 0.6
    own = silonorm.evaluate(crossed[0] / "fold-2", weak / "a.yaml", out=tmp_path / "a", split="test")
    tested = [row for row in scores(crossed[0], "a", 2) if row["split"] == "test"]
    assert own["metrics"]["auc"]["value"] == pytest.approx(auc(tested), abs=2e-3)


def test_hidden_counts_add_up_to_the_same_figures(crossed, weak, tmp_path):
    hidden = hubs.run(tmp_path, weak, privacy={"hide_counts": True}, **PROBE)
    assert hidden["metrics"]["auc"]["value"] == pytest.approx(crossed[1]["metrics"]["auc"]["value"], abs=1e-3)
    assert hidden["sites"]["a"]["counts_hidden"] and not hidden["sites"]["a"]["metrics"]


def test_an_interrupted_cross_validation_resumes_to_the_same_model(crossed, weak, tmp_path, monkeypatch):
    def stop_in_the_second(federation, model):
        if federation.study.evaluation.fold == 2:
            raise KeyboardInterrupt
        return phases.test(federation, model)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setitem(phases.PHASES, "test", stop_in_the_second)
        hubs.run(tmp_path, weak, test_sites=["d"], **PROBE)
    with pytest.raises(silonorm.ConfigError, match="Cannot resume: seed was 0"):
        hubs.run(tmp_path, weak, True, test_sites=["d"], seed=1, **PROBE)
    assert hubs.run(tmp_path, weak, True, test_sites=["d"], **PROBE)["metrics"] == crossed[1]["metrics"]
    assert largest_gap(final_model(tmp_path / "run"), final_model(crossed[0])) == 0


def test_the_folds_privacy_adds_up(weak, tmp_path):
    keys = {
        "method": "lockstep",
        "rounds": 1,
        "privacy": {"noise_multiplier": 2},
        "sites": ["a"],
        "model": MODEL,
    }
    summary = hubs.run(tmp_path, weak, evaluation={"folds": 2, "replicates": 0}, **keys)
    each = [
        json.loads(path.read_text())["privacy"]["epsilon"]
        for path in tmp_path.glob("run/fold-*/summary.json")
    ]
    assert summary["privacy"]["epsilon"] == pytest.approx(sum(each)) and len(each) == 2


def test_personal_models_of_simulated_sites_stay_apart(tmp_path):
    keys = {"method": "silobn", "rounds": 1, "local": {"steps": 1}, "model": MODEL, "classes": None}
    simulate = {"data": {"limit": 100}}
    summary = hubs.run(tmp_path, None, simulate=simulate, evaluation={"folds": 2, "replicates": 0}, **keys)
    assert sum(site["sizes"]["test"] for site in summary["sites"].values()) == 200 and summary["cross_site"]
    assert not (tmp_path / "run/model.safetensors").exists()
    assert (tmp_path / "run/sites/site-1.fold-2/model.safetensors").exists()


def test_a_sheet_that_names_its_test_patients_is_not_overruled(weak, tmp_path):
    shutil.copytree(weak, tmp_path / "sites")
    header, *rows = (weak / "a.csv").read_text().splitlines()
    lines = [
        f"{header},split",
        *(f"{row},{'test' if place < 20 else 'train'}" for place, row in enumerate(rows)),
    ]
    (tmp_path / "sites/a.csv").write_text("\n".join(lines))
    (tmp_path / "sites/a.yaml").write_text("{images: a, labels: a.csv, columns: {split: split}}")
    with pytest.raises(silonorm.RunError, match="its sheet names their splits"):
        hubs.run(tmp_path, tmp_path / "sites", **PROBE)
