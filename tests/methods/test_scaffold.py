"""The control variates on problems with a known answer."""

import numpy as np
import pytest
import torch
from torch import nn

from silonorm.core.errors import ConfigError
from silonorm.core.tensors import weighted_sum
from silonorm.methods.base import Total
from silonorm.methods.scaffold import Down, Server, Site, Up
from silonorm.methods.workbench import ServerRound
from silonorm.nn.roles import copy_tensors
from silonorm.study.preflight import check_study
from silonorm.training.optimizers import ServerOptimizer, server_spec
from support import make_study
from toys import split_of, take_step, workbench


class Slope(nn.Module):
    """Its one weight is the loss, so every gradient is 1."""

    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.zeros((), dtype=torch.float64))

    def forward(self, inputs):
        return self.w


def constant_gradient_step(local, option="II", own=0.0, pooled=0.0):
    study = make_study(method={"name": "scaffold", "option": option}, local=local, rounds=2)
    site = workbench(study, Slope(), split_of(np.zeros((10, 1, 1)), [0] * 10))
    site.loss = lambda logits, labels: logits
    state = Site(gradient_variate={"w": torch.tensor(own, dtype=torch.float64)})
    broadcast = Down(
        model=copy_tensors(site.network), gradient_variate={"w": torch.tensor(pooled, dtype=torch.float64)}
    )
    return site, *take_step(study, site, state, broadcast)


@pytest.mark.parametrize(
    ("local", "steps"),
    [
        ({"epochs": 2, "batch_size": 4, "warmup_rounds": 0, "schedule": "constant"}, 6),
        ({"epochs": 2, "batch_size": 4, "warmup_rounds": 2}, 6),
        ({"epochs": 2, "batch_size": 4, "warmup_rounds": 0, "schedule": "cosine"}, 6),
        ({"steps": 10, "momentum": 0.9, "warmup_rounds": 0, "schedule": "constant"}, 10),
        ({"steps": 10, "momentum": 0.9, "warmup_rounds": 2}, 10),
    ],
    ids=["epochs", "epochs, warm-up", "epochs, cosine", "momentum", "momentum, warm-up"],
)
@pytest.mark.parametrize(("own", "pooled"), [(0.0, 0.0), (5.0, -2.0)])
def test_a_constant_gradient_of_one_gives_a_variate_of_one(local, steps, own, pooled):
    site, state, _ = constant_gradient_step(local, own=own, pooled=pooled)
    assert site.training.steps == steps
    assert float(state.gradient_variate["w"]) == pytest.approx(1, abs=1e-12)


def test_the_textbook_shortcut_would_be_four_times_too_large():
    local = {"steps": 10, "lr": 0.1, "momentum": 0.9, "warmup_rounds": 0, "schedule": "constant"}
    _, _, update = constant_gradient_step(local)
    # Σ (1 − 0.9^t)/0.1 over t = 1..10 is 41.38.
    assert -float(update.model_change["w"]) / (10 * 0.1) == pytest.approx(4.138, abs=1e-3)


def test_each_step_follows_the_corrected_gradient():
    local = {"steps": 4, "lr": 0.1, "warmup_rounds": 0, "schedule": "constant"}
    _, _, update = constant_gradient_step(local, own=5.0, pooled=-2.0)
    assert float(update.model_change["w"]) == pytest.approx(-4 * 0.1 * (1 - 5 - 2))


def test_clipping_bounds_the_corrected_gradient():
    local = {"steps": 4, "lr": 0.1, "clip": 2, "warmup_rounds": 0, "schedule": "constant"}
    _, _, update = constant_gradient_step(local, own=5.0, pooled=-2.0)
    assert float(update.model_change["w"]) == pytest.approx(4 * 0.1 * 2, abs=1e-5)


def test_option_one_takes_the_gradient_of_all_the_data_at_the_received_model():
    study = make_study(method={"name": "scaffold", "option": 1}, local={"batch_size": 4, "weight_decay": 0.1})
    torch.manual_seed(0)
    pixels, labels = torch.randn(11, 1, 3), torch.randint(2, (11,))
    network = nn.Sequential(nn.Flatten(), nn.Linear(3, 2))
    decay = 0.05 * sum(parameter.square().sum() for parameter in network.parameters())
    expected = torch.autograd.grad(
        nn.functional.cross_entropy(network(pixels), labels) + decay, network[1].weight
    )
    site = workbench(study, network, split_of(pixels.numpy(), labels.numpy()))

    state, _ = take_step(study, site, Site(), Down(model=copy_tensors(site.network)))

    torch.testing.assert_close(state.gradient_variate["1.weight"], expected[0])


def test_a_site_does_not_take_an_unknown_split_for_the_validation_split():
    site = workbench(make_study(), Slope(), split_of(np.zeros((2, 1, 1)), [0, 0]))
    with pytest.raises(KeyError, match="test"):
        site.batches("test")


@pytest.mark.parametrize("option", ["I", "II"])
def test_the_global_variate_is_divided_by_all_sites(option):
    study = make_study(method={"name": "scaffold", "option": option})
    setup = workbench(study, Slope(), split_of(np.zeros((2, 1, 1)), [0, 0])).setup

    def reply(variate_change):
        # With c = 1 and A = 2, option II reads c_i⁺ − c_i = −c − Δ/A off the model's change.
        return 1 / 2, Up(
            model_change={"w": torch.tensor(-2.0 * (variate_change + 1))},
            gradient_variate_change={"w": torch.tensor(variate_change)} if option == "I" else {},
            rate_sum=2.0,
        ).whole()

    before = Server(model={"w": torch.tensor(0.0)}, gradient_variate={"w": torch.tensor(1.0)})
    current = ServerRound(
        setup,
        2,
        dict.fromkeys("abc", 1 / 3),
        ServerOptimizer(server_spec(study.server), setup.roles, {}),
        None,
    )
    mean = Up.from_whole(weighted_sum([reply(3.0), reply(6.0)]))
    after = study.method.server_step(current, before, Total(mean, 2 / 3, False))

    assert float(after.gradient_variate["w"]) == pytest.approx(1 + 3)
    assert float(after.model["w"]) == pytest.approx((-8 - 14) / 2)


@pytest.mark.parametrize("method", ["scaffold", "bn_scaffold"])
def test_adam_is_refused_with_the_reason(method):
    with pytest.raises(ConfigError, match=r"needs local\.optimizer: sgd, because"):
        check_study(make_study(method=method, local={"optimizer": "adam"}))
