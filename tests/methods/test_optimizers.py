"""Optimisers that are stated whole: groups of weights, and rules whose state has any shape."""

import copy

import pytest
import torch
from torch import nn

from silonorm.core.errors import ConfigError, RunError
from silonorm.federation.local import run_locally
from silonorm.nn.roles import trainable_weights
from silonorm.study.preflight import check_study
from silonorm.training.optimizers import RULES, SGD, AdamW, Group, Optimizer, OptimizerSpec, Rule, local_spec
from support import final_model, largest_gap, make_study
from toys import absent, last_checkpoint, run_meddled


class Gram(Rule):
    """Shampoo's left half: it keeps L = Σ G·Gᵀ, with a row and a column for each row of the weight."""

    name = "gram"

    def step(self, weights, gradient, state, rate):
        for name, weight in weights.items():
            rows = gradient[name].reshape(len(weight), -1)
            state[name]["gram"] = state[name].get("gram", torch.eye(len(weight))) + rows @ rows.T
            weight -= rate * torch.linalg.solve(state[name]["gram"], rows).view(weight.shape)


def study_of(method="lockstep", **keys):
    local = {"steps": 1, "batch_size": 8, "optimizer": "adamw", "lr": 0.1, "warmup_rounds": 0}
    simulate = {"sites": 2, "data": {"limit": 40}}
    evaluation = {"every": 2, "replicates": 0, "keep": "last"}
    common = {"model": "toys:Unbiased", "rounds": 4, "local": local, "simulate": simulate}
    return make_study(method=method, **common, evaluation=evaluation, **keys)


@pytest.fixture
def gram_for_adamw(monkeypatch):
    monkeypatch.setitem(RULES, "adamw", Gram)


def test_two_groups_take_pytorchs_steps_though_the_optimiser_is_rebuilt_from_its_state():
    torch.manual_seed(0)
    ours = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2)).double()
    theirs, inputs = copy.deepcopy(ours), torch.randn(4, 6, 3, dtype=torch.float64)
    matrices = Group(SGD(0.9, 0.01), lambda name, weight: weight.dim() > 1, rate_factor=5)
    spec, state = OptimizerSpec((matrices, Group(AdamW(0.8, 0.1))), lr=0.02, clip=0.3), {}
    pytorchs = [
        torch.optim.SGD([theirs[0].weight, theirs[2].weight], 0.1, 0.9, weight_decay=0.01),
        torch.optim.AdamW([theirs[0].bias, theirs[2].bias], 0.02, (0.8, 0.999), weight_decay=0.1),
    ]
    for batch in inputs:
        for network in (ours, theirs):
            network(batch).square().sum().backward()
        optimizer = Optimizer(spec, trainable_weights(ours), state)
        optimizer.step(spec.lr)
        state = optimizer.state()
        assert nn.utils.clip_grad_norm_(theirs.parameters(), 0.3) > 0.3
        for each in pytorchs:
            each.step()
        theirs.zero_grad()
    assert largest_gap(ours.state_dict(), theirs.state_dict()) < 1e-12
    first_layer = {name for name in state if name.startswith("0.")}
    assert first_layer == {"0.weight/momentum_buffer", "0.bias/step", "0.bias/exp_avg", "0.bias/exp_avg_sq"}


@pytest.mark.parametrize("method", ["lockstep", "local_only"], ids=["on the server", "at a site"])
def test_state_of_another_shape_lasts_through_a_checkpoint(method, gram_for_adamw, tmp_path):
    study = study_of(method)
    run_locally(study, tmp_path / "whole")
    with pytest.raises(RunError, match="Round 3"):
        run_meddled(study, tmp_path / "broken", absent({(3, "site-1")}))
    checkpoint = last_checkpoint(tmp_path / "broken")
    assert checkpoint.record.round == 2
    if method == "lockstep":
        assert checkpoint.state.optimizer["layers.0.weight/gram"].shape == (4, 4)
    run_locally(study, tmp_path / "broken", resume=True)
    place = "." if method == "lockstep" else "sites/site-1"
    assert largest_gap(*(final_model(tmp_path / run / place) for run in ("whole", "broken"))) == 0


def test_compression_refuses_a_rule_that_replicas_may_not_replay(gram_for_adamw, monkeypatch):
    check_study(study_of())
    with pytest.raises(ConfigError, match="which gram does not allow"):
        check_study(study_of(compression={"rank": 2}))
    monkeypatch.setattr(Gram, "replayable", True)
    check_study(study_of(compression={"rank": 2}))


def test_results_state_the_whole_optimiser():
    local = make_study(
        method="fedavg", local={"optimizer": "adamw", "lr": 0.2, "beta1": 0.7, "clip": 3}
    ).local
    expected = {"kind": "adamw", "lr": 0.2, "momentum": 0.7, "weight_decay": 0, "clip": 3}
    assert local_spec(local).summary() == expected
