"""`local.balance: prior`"""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from torch import nn

import silonorm
from silonorm.core.errors import ConfigError
from silonorm.data.dataset import ArrayImages
from silonorm.federation.local import run_locally
from silonorm.study.preflight import check_study, prior_problems
from support import final_model, largest_gap, make_study
from toys import OneByOne, split_of, workbench

PRIOR = {"batch_size": 8, "balance": "prior"}
MIXED = {"sites": 3, "data": {"limit": 200}, "partition": {"kind": "dirichlet"}}


class Linear(nn.Linear):
    def __init__(self, num_classes):
        super().__init__(2, num_classes)

    def forward(self, signals):
        return super().forward(signals.flatten(1))


def two_sites(root, split):
    """A sign of disease, and a mark that tells only the site. The sites have 10% and 70% ill."""
    random, site = np.random.default_rng(len(split)), int(root.name == "referral")
    ill = np.arange(2000) < 200 + 1200 * site
    rows = np.c_[ill + random.normal(size=2000), random.random(2000) < 0.1 + 0.8 * site].astype(np.float32)
    return [(torch.from_numpy(row)[None], int(label)) for row, label in zip(rows, ill, strict=True)]


def test_the_loss_is_that_of_the_logits_plus_the_smoothed_log_shares():
    # Shares of (7 + 1, 1 + 1, 0 + 1)/11.
    split = split_of(np.zeros((8, 1, 8, 8)), [0] * 7 + [1])
    site = workbench(make_study(local=PRIOR), OneByOne(3), split, classes=3)
    assert float(site.loss(torch.zeros(2, 3), torch.tensor([0, 1]))) == pytest.approx(
        -(math.log(8 / 11) + math.log(2 / 11)) / 2
    )


def test_of_several_labels_each_has_its_own_odds_among_the_known_answers():
    answers = np.array([[1, 0], [1, math.nan], [0, 0], [1, math.nan]])
    split = replace(split_of(np.zeros((4, 1, 8, 8)), [1, 1, 0, 1]), targets=ArrayImages(answers, 1))
    assert make_study(task="multilabel").loaded_task.log_prior(split, 2).exp().tolist() == pytest.approx(
        [4 / 2, 1 / 3]
    )


def test_the_mark_earns_nothing_and_a_sites_own_odds_give_its_risks(tmp_path):
    for name in ("screening", "referral"):
        (tmp_path / name).mkdir()
        policy = f"policy: {{datasets: ['{__name__}:two_sites'], models: ['{__name__}:Linear']}}"
        (tmp_path / f"{name}.yaml").write_text(f"images: {name}\n{policy}")

    def log_odds(balance):
        study = make_study(
            method="lockstep",
            model={"name": f"{__name__}:Linear"},
            sites=["screening", "referral"],
            simulate=None,
            dataset=f"{__name__}:two_sites",
            classes=["well", "ill"],
            rounds=60,
            local={"batch_size": 400, "balance": balance},
            server={"lr": 0.15},
        )
        run_locally(study, tmp_path / balance, site_configs=tmp_path)
        network = silonorm.load_model(tmp_path / balance).network
        return [*(network.weight[1] - network.weight[0]).tolist(), float(network.bias.detach().diff())]

    samples = [each for name in ("screening", "referral") for each in two_sites(tmp_path / name, "train")]
    pooled = LogisticRegression(C=1e6).fit(
        [row[0].numpy() for row, _ in samples], [ill for _, ill in samples]
    )
    assert log_odds("none") == pytest.approx([*pooled.coef_[0], *pooled.intercept_], abs=0.15)
    assert pooled.coef_[0, 1] > 2
    # Unit normals about 0 and 1 have the log likelihood ratio x − 1/2, to which a site adds its log odds.
    assert log_odds("prior") == pytest.approx([1, 0, -0.5], abs=0.15)


@pytest.mark.parametrize(
    "keys",
    [
        {"method": {"option": "I"}},
        {"method": {"name": "fedbps", "samples": 8}},
        {"method": "lockstep", "privacy": {"secure": True}},
        {
            "method": "lockstep",
            "privacy": {"unit": "image", "noise_multiplier": 0},
            "local": {"batch_size": 200},
        },
    ],
    ids=str,
)
def test_it_reaches_every_way_of_training(keys, tmp_path):
    for balance in ("none", "prior"):
        local = {"steps": 1, "batch_size": 8, "warmup_rounds": 1, "balance": balance} | keys.get("local", {})
        study = make_study(
            **keys | {"local": local}, model={"name": "toys:Unbiased"}, rounds=1, simulate=MIXED
        )
        run_locally(study, tmp_path / balance)
    assert largest_gap(final_model(tmp_path / "none"), final_model(tmp_path / "prior")) > 1e-4


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({}, "cannot learn to tell '.' from '.', because no site holds both"),
        ({"method": "fedgkt", "simulate": MIXED}, "fedgkt trains on all sites' features at once"),
        ({"task": "segmentation", "simulate": {}}, "labels of whole images"),
    ],
)
def test_where_it_cannot_work_it_is_refused(keys, cause):
    with pytest.raises(ConfigError, match=cause):
        check_study(make_study(local=PRIOR, **keys))


def test_the_server_refuses_disjoint_classes_too_but_not_a_chain_of_sites(tmp_path):
    with pytest.raises(ConfigError, match="no site holds both"):
        run_locally(make_study(local=PRIOR), tmp_path)
    assert not prior_problems(make_study(local=PRIOR), [[1, 1, 0, 0], [0, 0, 1, 1], [0, 1, 1, 0]], "abcd")
