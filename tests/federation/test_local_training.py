"""Batches, learning rates and class balance in the local loop."""

import json

import numpy as np
import pytest
import torch

from silonorm.core.errors import ConfigError
from silonorm.federation.local import run_locally
from silonorm.study.preflight import check_study
from silonorm.training.loop import learning_rate, round_batches
from silonorm.training.settings import LocalSettings
from support import final_model, largest_gap, make_study
from toys import OneByOne, split_of, workbench


def study_of(tmp_path, images, sites=1, **keys):
    pixels, labels = np.random.default_rng(0).random((images, 8, 8)), np.arange(images) % 2
    np.savez(
        tmp_path / "few.npz", train_images=pixels, train_labels=labels, test_images=pixels, test_labels=labels
    )
    data = {"kind": "npz", "path": tmp_path / "few.npz", "validation": 0}
    return make_study(
        model="toys:OneByOne", simulate={"sites": sites, "data": data, "partition": {"kind": "iid"}}, **keys
    )


@pytest.mark.parametrize("option", ["I", "II"])
@pytest.mark.parametrize(
    ("images", "local", "steps"),
    [
        (17, {"epochs": 2}, 2),
        (18, {"epochs": 2}, 4),
        (17, {"steps": 5}, 5),
        (5, {"epochs": 1}, 1),
        (5, {"steps": 3}, 3),
    ],
    ids=["one over", "two over", "one over, in steps", "under a batch", "under a batch, in steps"],
)
def test_awkward_sizes_train_and_every_image_is_scored(tmp_path, option, images, local, steps):
    study = study_of(tmp_path, images, method={"option": option}, local=local | {"batch_size": 16})
    summary = run_locally(study, tmp_path / "run")
    first = json.loads((tmp_path / "run" / "rounds.jsonl").read_text().splitlines()[0])
    assert first["by_site"]["site-1"]["steps"] == steps
    correct = summary["metrics"]["accuracy"]["value"] * images
    assert 0 < correct < images
    assert correct == pytest.approx(round(correct))


def test_a_site_without_images_is_refused_by_name(tmp_path):
    with pytest.raises(ConfigError, match=r"at least 2 training images: .*site-\d has 0"):
        check_study(study_of(tmp_path, 4, sites=6))


def test_rounds_go_through_whole_epochs():
    local, labels = LocalSettings(steps=3), np.zeros(24, int)
    seen = np.concatenate(
        [np.concatenate(round_batches(local, labels, 4, number, 0)) for number in (1, 2, 3, 4)]
    )
    assert sorted(seen[:24]) == sorted(seen[24:]) == list(range(24))
    assert seen[:24].tolist() != seen[24:].tolist()


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [("constant", [0.25, 1, 1, 1]), ("step", [0.25, 1, 1, 0.1]), ("cosine", [0.25, 1, 0.505, 0.01])],
)
def test_the_schedules(schedule, rates):
    local = LocalSettings(lr=1, warmup_rounds=2, schedule=schedule)
    assert [learning_rate(local, 10, done) for done in (0.5, 2, 6, 10)] == pytest.approx(rates)


TWO_PERCENT = np.repeat([0, 1], [980, 20])


def test_balanced_sampling_draws_a_rare_class_half_the_time():
    for balance, share in (("sampling", 0.5), ("none", 0.02)):
        drawn = np.concatenate(round_batches(LocalSettings(epochs=2, balance=balance), TWO_PERCENT, 50, 1, 0))
        assert TWO_PERCENT[drawn].mean() == pytest.approx(share, abs=0.03)


def test_class_weights_make_both_classes_count_equally():
    site = workbench(
        make_study(local={"balance": "weights"}),
        OneByOne(2),
        split_of(np.zeros((1000, 1, 8, 8)), TWO_PERCENT),
    )
    logits = torch.tensor([[0.0, 1.0]]).expand(1000, 2)
    expected = (np.log(1 + np.e) + np.log(1 + 1 / np.e)) / 2
    assert float(site.loss(logits, torch.tensor(TWO_PERCENT))) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("correction", ["renormalised", "additive"])
def test_mixed_precision_keeps_float32_state_and_lands_near_float32(tmp_path, correction):
    for precision in ("float32", "bfloat16"):
        run_locally(
            make_study(method={"correction": correction}, rounds=2, compute={"precision": precision}),
            tmp_path / precision,
        )
    full, mixed = final_model(tmp_path / "float32"), final_model(tmp_path / "bfloat16")
    assert {tensor.dtype for tensor in mixed.values()} == {torch.float32, torch.int64}
    assert 0 < largest_gap(full, mixed) < 0.05


def test_adam_trains_methods_without_variates(tmp_path):
    local = {"optimizer": "adam", "lr": 0.003, "warmup_rounds": 0}
    study = make_study(method="fedavg", local=local, simulate={"partition": {"kind": "iid"}})
    assert run_locally(study, tmp_path)["metrics"]["accuracy"]["value"] > 0.8
