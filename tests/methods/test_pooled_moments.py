"""FBN and Hybrid BN."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from silonorm.data.simulation import simulate_sites
from silonorm.federation.local import run_locally
from silonorm.methods.fbn import Hybrid
from support import final_model, largest_gap, make_study
from toys import committed_states
from wiretap import Wiretap

WHOLE_SITE = {"steps": 1, "batch_size": 1000, "warmup_rounds": 0}


@pytest.mark.parametrize("rate", [1, 0.25])
@pytest.mark.parametrize("method", [{"name": "fbn"}, {"name": "hybrid_bn", "samples": None}], ids=str)
def test_the_statistics_follow_those_of_all_sites_images_together(method, rate, tmp_path):
    labels = np.repeat([0, 1], [20, 60])
    signals = np.random.default_rng(0).random((80, 4)) / 4 + labels[:, None] / 2
    np.savez(tmp_path / "data.npz", train_images=signals, train_labels=labels)
    study = make_study(
        method=method | {"statistics_rate": rate},
        model="toys:InputNorm",
        rounds=1,
        local=WHOLE_SITE,
        simulate={"data": {"kind": "npz", "path": tmp_path / "data.npz"}},
    )
    run_locally(study, tmp_path / "run")
    train = simulate_sites(study.simulate, study.data_spec(), 0).pooled.train
    pooled, model = train.batch(np.arange(len(train)))[0].numpy(), final_model(tmp_path / "run")
    # A site's own variance is 1/192. Most of the pooled one lies between the sites.
    assert pooled.var() > 8 / 192
    assert float(model["norm.running_mean"]) == pytest.approx(rate * pooled.mean(), rel=1e-5)
    assert float(model["norm.running_var"]) == pytest.approx(1 - rate + rate * pooled.var(), rel=1e-4)


def test_fbn_trains_as_frozen_bn_does_until_the_statistics_move(tmp_path):
    def weights(name, rounds, **keys):
        local = {"steps": 3, "batch_size": 8, "warmup_rounds": 0, "clip": 10}
        run_locally(make_study(rounds=rounds, local=local, **keys), tmp_path / f"{name}{rounds}")
        model = final_model(tmp_path / f"{name}{rounds}")
        return {key: each for key, each in model.items() if key.endswith(("weight", "bias"))}

    first, second = (
        largest_gap(
            weights("fbn", n, method="fbn"), weights("frozen", n, method="fedavg", model={"norm": "frozen"})
        )
        for n in (1, 2)
    )
    assert first < 1e-7 < 1e-4 < second


@pytest.mark.parametrize("factor", [-40, 0.5, 40])
def test_the_hybrid_layer_and_its_gradient_are_the_papers_formula(factor):
    torch.manual_seed(0)
    layer = nn.BatchNorm2d(3).double()
    for tensor in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
        nn.init.uniform_(tensor, 0.5, 2)
    x, incoming = torch.randn(2, 5, 3, 2, 2, dtype=torch.float64)
    network = nn.Sequential(layer)
    hybrid = Hybrid(network, {"0": torch.full((3,), float(factor))})
    with hybrid.over(network):
        found = network(x.requires_grad_())

    share = hybrid.factors["0"].sigmoid()
    mean = share * x.mean((0, 2, 3)) + (1 - share) * layer.running_mean
    var = share * x.var((0, 2, 3), correction=0) + (1 - share) * layer.running_var
    expected = ((x.movedim(1, -1) - mean) / (var + layer.eps).sqrt() * layer.weight + layer.bias).movedim(
        -1, 1
    )
    wrt = [x, hybrid.factors["0"], *layer.parameters()]
    torch.testing.assert_close(*((y, *torch.autograd.grad(y, wrt, incoming)) for y in (found, expected)))
    if abs(factor) == 40:
        running = layer.running_mean.clone(), layer.running_var.clone()
        torch.testing.assert_close(found, functional.batch_norm(x, *running, *layer.parameters(), factor > 0))


def test_each_site_goes_on_training_its_own_factors_and_never_sends_them(tmp_path):
    def factors(rounds):
        run = Wiretap(make_study(method="hybrid_bn", rounds=rounds), tmp_path / str(rounds)).run()
        assert {name.partition("/")[0] for reply in run.replies("trained") for name in reply.tensors} == {
            "model_change",
            "moments",
        }
        return [torch.cat(list(state.factors.values())) for state in committed_states(run.folder)[1].values()]

    early, late = factors(1), factors(3)
    assert not torch.allclose(early[0], early[1])
    assert all(0 < first.norm() < second.norm() for first, second in zip(early, late, strict=True))
