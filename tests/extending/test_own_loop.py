"""BN-SCAFFOLD in a loop that is not ours."""

import copy
import subprocess
import sys

import pytest
import torch
from torch.nn import functional

from silonorm import BNScaffoldSite, ConfigError, RunError, add_variates
from silonorm.data.simulation import simulate_sites
from silonorm.federation.local import run_locally
from silonorm.nn.inputs import InputSpec
from silonorm.study.networks import new_network
from silonorm.training.loop import learning_rate, round_batches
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
    data = simulate_sites(study.simulate, study.data_spec(), 0).sites

    def train(model, optimizer, site, number):
        steps = round_batches(study.local, data[site].train.labels, 8, number, 0, "epoch", site)
        for step, positions in enumerate(steps, 1):
            images, labels = data[site].train.batch(positions)
            optimizer.param_groups[0]["lr"] = learning_rate(study.local, 4, number - 1 + step / len(steps))
            optimizer.zero_grad()
            functional.cross_entropy(model(images.double()), labels).backward()
            optimizer.step()

    server = add_variates(new_network(study, 10, InputSpec(1, (8, 8)))[0])
    theirs = federate(server, shares, 4, train, correction=correction)
    assert largest_gap(learned(theirs), learned(final_model(tmp_path))) < 1e-10


WEIGHTS = {"a": 1, "b": 2, "c": 3, "d": 5}


def play(server, kept, replies, dropped=""):
    """A round in which the server averages the state dicts of `replies`, and never holds a model."""
    sent = {}
    for site in replies + dropped:
        model = small_network(absences=bool(server["variates_before"].numel()))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
        scaffold = BNScaffoldSite(model, optimizer)
        scaffold.load_state_dict(kept.get(site, {}))
        model.load_state_dict(server)
        label = "abcd".index(site)
        images = torch.randn(8, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(label))
        with scaffold.round():
            for _ in range(3):
                optimizer.zero_grad()
                functional.cross_entropy(model(images + label), torch.full((8,), label)).backward()
                optimizer.step()
        kept[site], sent[site] = scaffold.state_dict(), model.state_dict()
    return mean_of({site: sent[site] for site in replies}), {site: sent[site] for site in replies}


def mean_of(states):
    total = sum(WEIGHTS[site] for site in states)
    names = next(iter(states.values()))
    return {name: sum(WEIGHTS[site] / total * each[name] for site, each in states.items()) for name in names}


def small_network(**options):
    torch.manual_seed(0)
    layers = torch.nn.Linear(4, 6), torch.nn.BatchNorm1d(6), torch.nn.Tanh(), torch.nn.Linear(6, 4)
    return add_variates(torch.nn.Sequential(*layers).double(), **options)


@pytest.mark.parametrize(
    "rounds",
    [
        ["abcd", "ab", "cd", "a", "d", "abcd", "bc"],
        ["ab", "bc", "ad", "c"],
        ["abcd", "ab+cd", "a+d", "bcd", "ac"],
    ],
    ids=["absent", "joining late", "replies dropped"],
)
def test_the_variates_stay_the_mean_over_all_sites_whoever_replies(rounds):
    reader, kept, latest = small_network(), {}, {}
    server = reader.state_dict()
    for sites in rounds:
        server, counted = play(server, kept, *sites.split("+"))
        latest |= counted
        reader = small_network()
        reader.load_state_dict(server)
        for buffer in ("gradient_variate", "statistic_variate"):
            torch.testing.assert_close(reader.get_buffer(buffer), mean_of(latest)[buffer], atol=1e-10, rtol=0)


def test_the_variate_of_a_site_that_lost_its_state_is_forgotten(monkeypatch):
    monkeypatch.setattr("silonorm.methods.own_loop._PATIENCE", 2)
    reader, kept = small_network(), {}
    server, _ = play(reader.state_dict(), kept, "ab")
    del kept["b"]
    for _ in range(3):
        server, latest = play(server, kept, "ab")
    reader.load_state_dict(server)
    assert torch.equal(reader.gradient_variate, mean_of(latest)["gradient_variate"])


def test_without_room_for_absences_one_is_an_error():
    server, kept = small_network(absences=False).state_dict(), {}
    for sites in ("abc", "abc", "ab"):
        server, _ = play(server, kept, sites)
    with pytest.raises(RunError, match="missed the last round"):
        play(server, kept, "abc")


def test_a_run_that_stored_only_the_variates_goes_on_to_the_same_model():
    kept = {}
    server, _ = play(small_network().state_dict(), kept, "abc")
    stored = {
        site: {name: each for name, each in state.items() if name.partition("/")[0].endswith("_variate")}
        for site, state in kept.items()
    }
    model = small_network()
    model.load_state_dict({name: each for name, each in server.items() if not name.startswith("variate")})
    resumed = model.state_dict()
    for sites in ("abc", "ac", "abc"):
        server, resumed = play(server, kept, sites)[0], play(resumed, stored, sites)[0]
    assert largest_gap(learned(server), learned(resumed)) < 1e-12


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
