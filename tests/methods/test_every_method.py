"""What every method must do. A new method is tested by adding its row."""

import re
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from silonorm.core.errors import RunError
from silonorm.data.simulation import simulate_sites
from silonorm.federation.local import run_locally
from silonorm.flare.wire import to_shareable
from silonorm.methods import METHODS
from silonorm.results.model import load_model
from silonorm.study import load_study
from support import ROOT, largest_gap, make_study, stepping_methods
from wiretap import Wiretap, all_models

STATISTICS = r".*\.(running_mean|running_var|num_batches_tracked)"


@dataclass(frozen=True)
class Row:
    # The names, in small_cnn, of the tensors that stay at the site.
    stays: str = "nothing"
    # Whether the other tensors' changes are uploaded.
    uploads_weights: bool = True
    # Those whose change the server finds in another way.
    unsent: str = "nothing"
    settings: dict = field(default_factory=dict)


ROWS = {
    "lockstep": Row(uploads_weights=False),
    "probe": Row(uploads_weights=False),
    "bn_scaffold": Row(),
    "scaffold": Row(),
    "fedavg": Row(),
    "silobn": Row(STATISTICS),
    "fedbn": Row(r"features\.(1|4|7|10)\..*"),
    "fedtan": Row(),
    "fixbn": Row(),
    "fbn": Row(unsent=STATISTICS),
    "hybrid_bn": Row(unsent=STATISTICS),
    "fedbps": Row(STATISTICS, settings={"share": "auto", "samples": 8}),
    "fedper": Row(r"classifier\..*"),
    "lg_fedavg": Row(r"features\..*"),
    "fedmix": Row(),
    "fedadp": Row(settings={"memory_mb": [0.3, 1]}),
    "fedgkt": Row(r"features\.[01]\..*", uploads_weights=False),
    "centralized": Row(),
    "local_only": Row(".*"),
}
STEPPING = stepping_methods()
# Each of these runs the network, or its BN layers, in a way of its own. The others follow one of them.
OWN_PASSES = ["lockstep", "bn_scaffold", "fedtan", "hybrid_bn", "fedbps", "fedadp", "fedgkt"]


def study_of(method, **keys):
    study = make_study(method={"name": method, **ROWS[method].settings}, **keys)
    if not study.method.plan().one_step:
        return study
    rounds = study.rounds * study.local.steps
    return study.changed({"rounds": rounds, "local.steps": 1})


def short_study(method):
    """Two of three unequal sites take part in each round, so some sites' state has to wait for them."""
    return study_of(
        method,
        model={"arguments": {"width": 4}},
        rounds=4,
        local={"steps": 2, "batch_size": 8, "momentum": 0.5, "warmup_rounds": 1},
        simulate={"sites": 3, "data": {"limit": 90}, "partition": {"kind": "dirichlet", "sizes": [1, 2, 3]}},
        federation={"participation": 0.67},
        evaluation={"every": 2, "replicates": 0, "keep": "last"},
    )


@pytest.fixture(scope="module", params=STEPPING)
def short_run(request, tmp_path_factory):
    return Wiretap(short_study(request.param), tmp_path_factory.mktemp(request.param)).run()


@pytest.fixture(scope="module", params=STEPPING)
def full_run(request, tmp_path_factory):
    study = study_of(
        request.param,
        model={"arguments": {"width": 8}} | ({} if request.param == "lockstep" else {"norm": "batch"}),
        rounds=6,
        local={"steps": 8, "batch_size": 16, "optimizer": "sgd", "lr": 0.1, "warmup_rounds": 0},
        simulate={"sites": 2, "data": {"limit": 400}, "partition": {"kind": "iid"}},
    )
    return Wiretap(study, tmp_path_factory.mktemp(request.param)).run()


def model_folder(run, site):
    own = run.folder / "sites" / site
    return own if (own / "model.safetensors").exists() else run.folder


def held_out_images(run, site):
    study = run.study
    split = simulate_sites(study.simulate, study.data_spec(), study.seed).sites[site].test
    return split.batch(np.arange(len(split)))


def test_every_method_has_a_row_a_study_file_and_an_entry_in_the_docs():
    assert ROWS.keys() == METHODS.keys()
    manual = "\n".join(page.read_text(encoding="utf-8") for page in (ROOT / "docs").rglob("methods.md"))
    for name in METHODS:
        assert load_study(ROOT / "studies" / f"{name}.yaml").method.name == name
        assert re.search(rf"^#+ .*`{name}`", manual, re.MULTILINE)


def test_it_learns(full_run):
    # Ten classes, so chance is 0.1.
    assert full_run.summary["metrics"]["accuracy"]["value"] > 0.7


def test_the_exported_model_gives_the_reported_accuracy(full_run):
    images, labels = held_out_images(full_run, "site-2")
    predicted = load_model(model_folder(full_run, "site-2")).probabilities(images).argmax(dim=1)
    reported = full_run.summary["sites"]["site-2"]["metrics"]["accuracy"]["value"]
    assert float((predicted == labels).double().mean()) == pytest.approx(reported)


def test_the_batch_counter_stays_an_int64_of_no_shape(full_run):
    model = load_file(model_folder(full_run, "site-1") / "model.safetensors")
    counters = [tensor for name, tensor in model.items() if name.endswith("num_batches_tracked")]
    assert len(counters) == 4
    assert all(counter.dtype == torch.int64 and counter.shape == () for counter in counters)
    assert all((counter > 0) == full_run.study.model.has_batch_statistics for counter in counters)
    sent = [name for reply in full_run.replies("trained") for name in reply.tensors]
    assert all(name.startswith("model_change/") for name in sent if "num_batches_tracked" in name)


def test_what_stays_is_in_no_message_from_a_site(short_run):
    row = ROWS[short_run.study.method.name]
    names = [
        name for name in load_file(short_run.folder / "model.safetensors") if not name.endswith(".alpha")
    ]
    staying = {name for name in names if re.fullmatch(row.stays, name)}
    assert bool(staying) == (row.stays != "nothing")
    carried = [to_shareable(reply)["DXO"] for _, _, reply in short_run.traffic]
    text = " ".join(f"{list(message['data'])} {message['meta']}" for message in carried)
    assert not [name for name in staying if name in text]
    uploaded = {name for name in names if f"'model_change/{name}'" in text}
    unsent = {name for name in names if re.fullmatch(row.unsent, name)}
    assert uploaded == (set(names) - staying - unsent if row.uploads_weights else set())


def test_a_run_that_fails_twice_resumes_exactly_at_sites_built_anew_for_each_message(short_run, tmp_path):
    for number in (2, 4):

        def lose_the_round(site, request, reply, number=number):
            return None if request.header.round == number and reply.header.kind == "trained" else reply

        with pytest.raises(RunError, match=f"Round {number}"):
            Wiretap(short_run.study, tmp_path, lose_the_round, forgetful=number > 2).run(resume=number > 2)
    summary = run_locally(short_run.study, tmp_path, resume=True)
    assert largest_gap(all_models(tmp_path), all_models(short_run.folder)) == 0
    assert summary["details"] == short_run.summary["details"]


@pytest.mark.parametrize(
    ("method", "model", "shape"),
    [(method, "Volume", (4, 4, 5)) for method in OWN_PASSES]
    + [(method, "Signal", (12,)) for method in ("lockstep", "bn_scaffold", "fedgkt")],
)
def test_a_users_own_module_trains_and_its_weights_load_strictly(method, model, shape, tmp_path):
    random = np.random.default_rng(0)
    images, labels = random.integers(0, 256, (60, *shape), dtype=np.uint8), np.arange(60) % 2
    np.savez(tmp_path / "data.npz", train_images=images, train_labels=labels)
    data = {"kind": "npz", "path": tmp_path / "data.npz"}
    simulate = {"sites": 2, "data": data, "partition": {"kind": "iid"}}
    study = study_of(method, model=f"user_models:{model}", rounds=2, simulate=simulate)
    run = Wiretap(study, tmp_path / "run").run()
    trained = load_model(model_folder(run, "site-1")).network
    assert type(trained).__name__ == model
    first = run.requests("train")[0].tensors
    name = next(name for name, tensor in trained.named_parameters() if f"model/{name}" in first)
    assert not torch.equal(trained.get_parameter(name), first[f"model/{name}"])
    if study.model.norm != "mix":
        type(trained)(2, 1).load_state_dict(trained.state_dict(), strict=True)


@pytest.mark.parametrize("method", OWN_PASSES)
def test_mixed_precision_and_a_frozen_first_layer(method, tmp_path):
    study = study_of(
        method,
        model={"arguments": {"width": 4}, "freeze": "features.0"},
        rounds=2,
        simulate={"sites": 2, "data": {"limit": 40}},
        compute={"precision": "bfloat16"},
    )
    run = Wiretap(study, tmp_path).run()
    model = load_file(model_folder(run, "site-1") / "model.safetensors")
    assert torch.equal(
        model["features.0.weight"], run.requests("train")[0].tensors["model/features.0.weight"]
    )
    assert {tensor.dtype for tensor in model.values()} == {torch.float32, torch.int64}
