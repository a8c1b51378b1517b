"""BN-SCAFFOLD in a loop that is not ours."""

import copy
import subprocess
import sys

import pytest
import torch
from torch.nn import functional

from silonorm import BNScaffoldSite, ConfigError, add_variates
from silonorm.data.simulation.sites import simulate_sites
from silonorm.federation.local_engine import run_locally
from silonorm.study.networks import new_network
from silonorm.training.schedule import learning_rate, round_batches
from support import ROOT, final_model, largest_gap, make_study

EXAMPLE = ROOT / "examples" / "own_loop"


def federate(server, shares, rounds, train, **options):
    """A plain weighted mean of state dicts. Sites are built anew each round, as a new process would."""
    kept = {}
    for number in range(1, rounds + 1):
        replies = []
        for site in shares:
            model = copy.deepcopy(server)
            optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5)
            scaffold = BNScaffoldSite(model, optimizer, **options)
            scaffold.load_state_dict(kept.get(site, {}))
            with scaffold.round():
                train(model, optimizer, site, number)
            kept[site] = scaffold.state_dict()
            replies.append(model.state_dict())
        pairs = list(zip(shares.values(), replies, strict=True))
        server.load_state_dict(
            {name: sum(share * reply[name] for share, reply in pairs) for name in replies[0]}
        )
    return server.state_dict()


def learned(tensors):
    return {
        name: each for name, each in tensors.items() if "num_batches" not in name and "variate" not in name
    }


@pytest.mark.parametrize("correction", ["renormalised", "additive", "none"])
def test_it_gives_the_model_of_our_loop(correction, tmp_path):
    study = make_study(
        method={"correction": correction},
        model="toys:Smooth",
        rounds=4,
        local={"epochs": 1, "batch_size": 8, "momentum": 0.5, "warmup_rounds": 2},
        simulate={"sites": 3, "data": {"limit": 90}, "partition": {"kind": "dirichlet", "sizes": [1, 2, 3]}},
    )
    shares = {name: site["weight"] for name, site in run_locally(study, tmp_path)["sites"].items()}
    data = simulate_sites(study.simulate, study.images, None, 0).sites

    def train(model, optimizer, site, number):
        steps = round_batches(study.local, data[site].train.labels, 8, number, 0, "epoch", site)
        for step, positions in enumerate(steps, 1):
            images, labels = data[site].train.batch(positions)
            optimizer.param_groups[0]["lr"] = learning_rate(study.local, 4, number - 1 + step / len(steps))
            optimizer.zero_grad()
            functional.cross_entropy(model(images.double()), labels).backward()
            optimizer.step()

    server = add_variates(new_network(study, 10, (1, 8, 8))[0])
    theirs = federate(server, shares, 4, train, correction=correction)
    assert largest_gap(learned(theirs), learned(final_model(tmp_path))) < 1e-10


@pytest.mark.parametrize(
    ("optimizer", "cause"),
    [
        (torch.optim.Adam, "not Adam"),
        (lambda weights: torch.optim.SGD(weights, momentum=0.9, nesterov=True), "nesterov"),
    ],
)
def test_an_optimiser_whose_steps_give_no_variate_is_refused(optimizer, cause):
    model = torch.nn.Linear(2, 2)
    with pytest.raises(ConfigError, match=cause):
        BNScaffoldSite(model, optimizer(model.parameters()))


@pytest.mark.flare
def test_the_example_under_flares_client_api_gives_the_model_of_our_loop(tmp_path, monkeypatch):
    subprocess.run([sys.executable, EXAMPLE / "job.py", tmp_path], check=True, capture_output=True)
    theirs = torch.load(next(tmp_path.rglob("FL_global_model.pt")), weights_only=True)["model"]

    monkeypatch.syspath_prepend(EXAMPLE)
    (tmp_path / "same.py").write_text(SAME_STUDY)
    monkeypatch.syspath_prepend(tmp_path)
    for site in ("site-1", "site-2"):
        policy = "{models: [same:network], datasets: [same:data]}"
        (tmp_path / f"{site}.yaml").write_text(f"images: {site}\npolicy: {policy}")
    local = {"steps": 5, "batch_size": 1000, "momentum": 0.5, "warmup_rounds": 0, "schedule": "constant"}
    keys = {"sites": ["site-1", "site-2"], "classes": list("0123456789"), "dataset": "same:data"}
    study = make_study(model="same:network", rounds=4, local=local, simulate=None, **keys)
    run_locally(study, tmp_path / "ours", site_configs=tmp_path)
    assert largest_gap(learned(theirs), learned(final_model(tmp_path / "ours"))) < 1e-4


SAME_STUDY = """
import digits

def network():
    return digits.Net()

def data(root, split):
    return list(zip(*digits.site_data(root.name))) if split == "train" else []
"""
